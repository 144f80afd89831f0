"""diffusers pipelines as our kind of model: unconditional, or text-to-image in Stable Diffusion 1/2 layout."""

import json
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.config.section import Values
from ddpm_trainer.core.batch import Batch
from ddpm_trainer.core.randomness import Purpose, normal
from ddpm_trainer.diffusion.objectives import Ddpm, Network
from ddpm_trainer.errors import TrainerError, first_line, import_extra
from ddpm_trainer.models.diffusion_model import DiffusionModel

PREDICTIONS = {"epsilon": "noise", "sample": "clean", "v_prediction": "v"}
_UNCONDITIONAL = ("DDPMPipeline", "DDIMPipeline", "PNDMPipeline")
_TEXT_TO_IMAGE = "StableDiffusionPipeline"


class PipelineModel(DiffusionModel):
    objective: Ddpm

    def __init__(self, pipeline: Any, schedule: Values) -> None:
        scheduler = import_extra("diffusers", "pretrained").DDPMScheduler.from_config(schedule)
        size, prediction = pipeline.unet.config.sample_size, PREDICTIONS[scheduler.config.prediction_type]
        settings = {
            "image_size": [self._scale(pipeline) * side for side in ([size] * 2 if isinstance(size, int) else size)],
            "channels": (pipeline.vae if self.takes_prompts else pipeline.unet).config.in_channels,
            "objective": "ddpm",
            "prediction": prediction,
            "timesteps": len(scheduler.alphas_cumprod),
            "condition_dropout": 0.1,
            "sampler": "dpmpp-2m",
            "clip_sample": not self.takes_prompts and scheduler.config.clip_sample,
            "guidance": 7.5 if self.takes_prompts else 1.0,
        }
        super().__init__(pipeline.unet, Ddpm(scheduler.alphas_cumprod, prediction), settings)
        self.pipeline = pipeline

    @staticmethod
    def _scale(pipeline: Any) -> int:
        """Pixels to a side of one position of the network's input."""
        return getattr(pipeline, "vae_scale_factor", 1)

    def configured(self, values: Values, settings: Values) -> "PipelineModel":
        """Ready to be fine-tuned with these settings."""
        if values.get("class_conditional") or values.get("dropout"):
            raise TrainerError("--class-conditional and --dropout cannot be added to a diffusers model.")
        multiple = self._scale(self.pipeline) * 2 ** (len(self.pipeline.unet.config.block_out_channels) - 1)
        if any(side % multiple for side in values["image_size"]):
            raise TrainerError(f"This model needs an --image-size that is a multiple of {multiple}.")
        own = {key: self.settings[key] for key in ("objective", "prediction", "timesteps")}
        chosen = {"condition_dropout": 0.1, "min_snr": 0.0, "activation_checkpointing": False}
        self.settings = settings | own | {key: values.get(key, default) for key, default in chosen.items()}
        if self.settings["min_snr"] and self.objective.alpha_bar[-1] == 0:
            raise TrainerError("--min-snr would give no weight to this model's last timestep, which is pure noise.")
        self.objective = Ddpm(self.objective.alpha_bar, self.objective.prediction, self.settings["min_snr"])
        self.requires_grad_(False)
        for _, part in self.named_parts():
            part.requires_grad_(True)
        if self.settings["activation_checkpointing"]:
            self.pipeline.unet.enable_gradient_checkpointing()
        return self

    def conditioned(self, labels: Tensor, captions: Sequence[str], hidden: Tensor) -> Network:
        return self._call_unet

    def _call_unet(self, noisy: Tensor, level: Tensor, *conditions: Tensor) -> Tensor:
        images, time = self.objective.network_inputs(noisy, level)
        return self.network(images, time.long(), *conditions).sample

    def named_parts(self) -> Iterator[tuple[str, nn.Module]]:
        yield "unet", self.network


class TextToImageModel(PipelineModel):
    takes_prompts = True

    def __init__(self, pipeline: Any, schedule: Values) -> None:
        super().__init__(pipeline, schedule)
        self.vae, self.text_encoder = pipeline.vae, pipeline.text_encoder

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """With prior preservation (Ruiz et al., 2022, arXiv 2208.12242, equation 2), class images have the label 1."""
        if prompt := self.settings.get("instance_prompt"):
            batch = batch._replace(captions=[caption or prompt for caption in batch.captions])
        if "class_fingerprint" not in self.settings or not self.training:
            return super().forward(batch)
        losses, is_prior = self.losses(batch), batch.labels == 1
        own, prior = (2 * (losses * rows).mean() for rows in (~is_prior, is_prior))  # they come half and half
        return {"loss": own + self.settings["prior_weight"] * prior, "prior_loss": prior}

    def conditioned(self, labels: Tensor, captions: Sequence[str], hidden: Tensor) -> Network:
        length = self.text_encoder.config.max_position_embeddings
        options = {"padding": "max_length", "max_length": length, "truncation": True, "return_tensors": "pt"}
        tokens = self.pipeline.tokenizer(["", *captions], **options).input_ids.to(hidden.device)
        text = self.text_encoder(torch.where(hidden[:, None], tokens[:1], tokens[1:]))[0]
        return lambda noisy, level: self._call_unet(noisy, level, text)

    def encode(self, images: Tensor, keys: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):  # these autoencoders overflow in fp16
            posterior = self.vae.encode(images).latent_dist
        drawn = posterior.mean + posterior.std * normal(keys, Purpose.LATENT, posterior.mean.shape[1:])
        return drawn * self.vae.config.scaling_factor

    def decode(self, clean: Tensor) -> Tensor:
        return self.vae.decode(clean / self.vae.config.scaling_factor).sample

    @property
    def noise_shape(self) -> tuple[int, ...]:
        return self.vae.config.latent_channels, *(side // self._scale(self.pipeline) for side in self.shape[1:])

    def named_parts(self) -> Iterator[tuple[str, nn.Module]]:
        yield from super().named_parts()
        if self.settings.get("train_text_encoder"):
            yield "text", self.text_encoder

    def train(self, mode: bool = True) -> "TextToImageModel":
        super().train(mode)
        self.vae.eval()
        self.text_encoder.train(mode and bool(self.settings.get("train_text_encoder")))
        return self


def load_pipeline(source: str) -> PipelineModel:
    """By path or by name on the Hugging Face Hub. Only stock classes are built, so no code of the model's is run."""
    diffusers = import_extra("diffusers", "pretrained")
    diffusers.utils.logging.disable_progress_bar()
    diffusers.utils.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "The `local_dir_use_symlinks`")  # diffusers' own call, which no user can mend
    try:
        index = diffusers.DiffusionPipeline.load_config(source)
        kind = index.get("_class_name")
        if kind not in (*_UNCONDITIONAL, _TEXT_TO_IMAGE):
            raise TrainerError(f"{source} is a {kind}. Supported are {', '.join(_UNCONDITIONAL)} and {_TEXT_TO_IMAGE}.")
        if kind == _TEXT_TO_IMAGE:
            import_extra("transformers", "pretrained").utils.logging.disable_progress_bar()
        options = {"safety_checker": None, "requires_safety_checker": False} if kind == _TEXT_TO_IMAGE else {}
        pipeline = getattr(diffusers, kind).from_pretrained(source, dtype=torch.float32, **options)
    except (OSError, ValueError, AttributeError) as error:
        place = "" if Path(source).exists() else f"there is no {Path(source).absolute()}, and from the Hub: "
        raise TrainerError(f"Cannot load {source}: {place}{first_line(error)}") from error
    schedule = json.loads(pipeline.scheduler.to_json_string())
    _check_layout(source, pipeline, schedule)
    return (TextToImageModel if kind == _TEXT_TO_IMAGE else PipelineModel)(pipeline, schedule).eval()


def _check_layout(source: str, pipeline: Any, schedule: Values) -> None:
    unet = pipeline.unet.config
    faults = {
        f"uses {type(pipeline.scheduler).__name__}, which has no DDPM schedule": "beta_schedule" not in schedule,
        f"predicts {schedule.get('prediction_type')}": schedule.get("prediction_type", "epsilon") not in PREDICTIONS,
        f"has a U-Net from {unet.in_channels} channels to {unet.out_channels}": unet.in_channels != unet.out_channels,
        "needs class labels": unet.get("num_class_embeds") or unet.get("class_embed_type"),
        "needs further conditions": unet.get("addition_embed_type") or unet.get("time_cond_proj_dim"),
        "does not state its image size": unet.sample_size is None,
    }
    for fault in (fault for fault, found in faults.items() if found):
        raise TrainerError(f"{source} {fault}, and that layout is not supported.")
