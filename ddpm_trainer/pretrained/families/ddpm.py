"""What the pipelines share that are a U-Net on a DDPM schedule."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

import torch

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.objectives import ObjectiveOptions, Prediction
from ddpm_trainer.core.text import hash_of_bytes
from ddpm_trainer.diffusion.objectives import Ddpm, Objective
from ddpm_trainer.errors import TrainerError, import_extra
from ddpm_trainer.pretrained.families.base import Family
from ddpm_trainer.pretrained.stored import mapped_tensors, stored_dtype

PREDICTIONS: dict[str, Prediction] = {"epsilon": "noise", "sample": "clean", "v_prediction": "v"}
"""Our name for each of diffusers' prediction types."""
PREDICTION_TYPES = {ours: theirs for theirs, ours in PREDICTIONS.items()}

_SCHEDULE_KEYS = (
    *("num_train_timesteps", "beta_schedule", "beta_start", "beta_end", "trained_betas"),
    *("rescale_betas_zero_snr", "prediction_type"),
)
# PNDM, which Stable Diffusion 1 comes with, has no such option. Trailing steps begin at the one that is pure noise.
_ZERO_TERMINAL_SNR = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing", "clip_sample": False}
_CHANGE_SCHEDULE = "from diffusers import {0}\n\npipeline.scheduler = {0}.from_config(pipeline.scheduler.config, {1})\n"


class DdpmFamily(Family):
    """A U-Net that has learnt a table of noise levels."""

    denoiser_name = "unet"
    added_conditions: ClassVar[str | None] = None
    """The U-Net's `addition_embed_type`."""

    is_marked_zero_snr = False
    """Whether its file asks for zero terminal SNR, which its scheduler may lack."""

    def __init__(self, pipeline: Any, source: str) -> None:
        super().__init__(pipeline, source)
        schedule, unet = json.loads(pipeline.scheduler.to_json_string()), pipeline.unet.config
        has_other_conditions = unet.get("addition_embed_type") != self.added_conditions
        prediction = schedule.get("prediction_type", "epsilon")
        checks = {
            f"uses {type(pipeline.scheduler).__name__}, which has no DDPM schedule": "beta_schedule" not in schedule,
            f"predicts {prediction}": prediction not in PREDICTIONS,
            f"has a U-Net from {unet.in_channels} channels to {unet.out_channels}": unet.in_channels
            != unet.out_channels,
            "needs class labels": unet.get("num_class_embeds") or unet.get("class_embed_type"),
            "needs further conditions": has_other_conditions or unet.get("time_cond_proj_dim"),
            "does not state its image size": unet.sample_size is None,
        }
        self._refuse_layout(checks)
        # Of the settings, since their results could round otherwise on another CPU.
        settings = json.dumps([self.scheduler.config[key] for key in _SCHEDULE_KEYS])
        self.schedule_hash = hash_of_bytes([settings.encode()], digits=16)

    @classmethod
    def open(cls, pipeline_class: Any, folder: Path, variant: str | None, source: str) -> Self:
        names = ("unet", "text_encoder", "text_encoder_2")
        dtypes = {name: stored_dtype(mapped_tensors(folder / name, variant)) for name in names}
        dtype = torch.float16 if variant == "fp16" else dtypes | {"default": torch.float32}
        return cls(
            pipeline_class.from_pretrained(str(folder), variant=variant, dtype=dtype, **cls.loading_options()), source
        )

    @property
    def scheduler(self) -> Any:
        """The process that the pipeline was trained on, whichever sampler it came with."""
        schedule = json.loads(self.pipeline.scheduler.to_json_string())
        return import_extra("diffusers", "pretrained").DDPMScheduler.from_config(schedule)

    def objective(self, spec: ModelSpec) -> Objective:
        self._adopt(spec.objective)
        alpha_bar = self.scheduler.alphas_cumprod
        if spec.objective.min_snr and alpha_bar[-1] == 0:
            raise TrainerError("--min-snr would give no weight to this model's last timestep, which is pure noise.")
        return Ddpm(alpha_bar, spec.objective.prediction, spec.objective.min_snr)

    def _adopt(self, wanted: ObjectiveOptions) -> None:
        """Give the pipeline's scheduler the prediction type and the terminal SNR of a run, for exports to have them."""
        own = self.scheduler.config
        if PREDICTIONS[own.prediction_type] != wanted.prediction:
            self.change_scheduler(prediction_type=PREDICTION_TYPES[wanted.prediction])
        if wanted.zero_terminal_snr and not own.rescale_betas_zero_snr:
            self.change_scheduler("DDIMScheduler", **_ZERO_TERMINAL_SNR)

    def change_scheduler(self, name: str | None = None, **changes: object) -> None:
        """Change some settings of the pipeline's scheduler, and with a `name` its class."""
        old = self.pipeline.scheduler
        name = name or type(old).__name__
        self.pipeline.scheduler = getattr(import_extra("diffusers", "pretrained"), name).from_config(
            old.config, **changes
        )
        self.adjusting_code += scheduler_code(name, changes)

    def write_pipeline(self, folder: Path, image_size: tuple[int, int]) -> None:
        for module in self.modules:
            module.float()
        height, width = (side // self.stride for side in image_size)
        self.denoiser.register_to_config(sample_size=height if height == width else (height, width))
        self.pipeline.save_pretrained(folder)

    @property
    def size_multiple(self) -> int:
        halvings = len(self.denoiser.config.block_out_channels) - 1
        return self.stride * 2**halvings

    @property
    def native_size(self) -> tuple[int, int]:
        size = self.denoiser.config.sample_size
        height, width = (size, size) if isinstance(size, int) else size
        return self.stride * height, self.stride * width

    def _spec(self, **own: Any) -> ModelSpec:
        """Return the spec of the pipeline as it is, from what all these families state alike and these settings."""
        config = self.scheduler.config
        prediction = PREDICTIONS[config.prediction_type]
        schedule = {
            "objective": "ddpm",
            "prediction": prediction,
            "timesteps": config.num_train_timesteps,
            "zero_terminal_snr": prediction != "noise" and (config.rescale_betas_zero_snr or self.is_marked_zero_snr),
        }
        return ModelSpec.of(Layer({"image_size": list(self.native_size), "sampler": "dpmpp-2m"} | schedule | own))


def scheduler_code(name: str, changes: dict[str, object]) -> str:
    """Return the lines of a model card that give `pipeline` a scheduler of this class with these changes."""
    return _CHANGE_SCHEDULE.format(name, ", ".join(f"{key}={value!r}" for key, value in changes.items()))
