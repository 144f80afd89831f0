"""The built-in model: a backbone, an objective, a codec, a conditioner and losses. The loop sees only its `forward`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.objectives import is_auxiliary
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.core.batch import Batch, Condition
from ddpm_trainer.core.randomness import Purpose, normal_quantile, uniforms
from ddpm_trainer.data.images.picture import Picture, name_of
from ddpm_trainer.data.warps import WarpControl, warp
from ddpm_trainer.diffusion.guidance import apply_guidance, guide_internally
from ddpm_trainer.diffusion.objectives import QUANTILE_MARGIN, Objective, Predictor
from ddpm_trainer.diffusion.process import add_noise, clean_from
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.models.backbones import Backbone, NoisyImages, split_heads
from ddpm_trainer.models.codecs import Codec, Shape
from ddpm_trainer.models.conditioning import Conditioner
from ddpm_trainer.models.image_to_image import read_input, sample_all_from_input
from ddpm_trainer.models.losses import (
    Examined,
    Judged,
    Labeller,
    LossTerm,
    fork,
    training_scalars,
    validation_scalars,
    with_early_loss,
    with_terms,
)
from ddpm_trainer.models.sampling import plan_samples, sample_all


class DiffusionModel(nn.Module):
    """A diffusion model, composed of its parts. Of all that it has, only `sample` is public."""

    network: nn.Module
    """Every backbone has a module of this name."""
    warp_control: WarpControl | None
    """Only while it trains with --augment auto."""

    def __init__(
        self,
        spec: ModelSpec,
        backbone: Backbone,
        objective: Objective,
        codec: Codec,
        conditioner: Conditioner,
        terms: Sequence[LossTerm] = (),
        labeller: Labeller | None = None,
    ) -> None:
        """`terms` and `labeller` are only for training. A model that has been loaded to sample has neither."""
        super().__init__()
        self.spec = spec
        self.backbone = backbone
        self.objective = objective
        self.codec = codec
        self.conditioner = conditioner
        self.terms = terms
        self.labeller = labeller
        self.warp_control = None
        # Stored optimizer states and the fingerprints of base models depend on this order.
        self._parts = [backbone, codec, conditioner, *terms, *filter(None, [labeller])]
        for part in self._parts:
            for name, module in part.modules().items():
                self.add_module(name, module)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the loss. All randomness comes from the examples' keys, so none depends on how a step was split."""
        if not isinstance(batch, Batch):
            raise TrainerError("A loaded model is for sampling. To train it on, run: ddpm-trainer train --from RUN")
        if self.training and self.spec.conditioning.augment:
            batch = warp(batch, self._warp_probability())
        clean = self.codec.encode_batch(batch)
        shapes = {Purpose.NOISE_LEVEL: (), Purpose.NOISE: clean.shape[1:], Purpose.DROP_CONDITION: ()}
        draws = uniforms(batch.keys, shapes)
        half_logsnr = self._noise_levels(batch, draws[Purpose.NOISE_LEVEL])
        epsilon = normal_quantile(draws[Purpose.NOISE])
        drop_condition = draws[Purpose.DROP_CONDITION] < self.spec.conditioning.dropout
        examples, condition = Examined(batch.images, batch.keys), self.conditioner.from_batch(batch)
        if self.labeller:
            condition = condition.with_fields_of(self.labeller(examples))
        predict = self._predictor_of_heads(condition, drop_condition)

        noisy = add_noise(clean, epsilon, half_logsnr)
        prediction, early = split_heads(predict(noisy, half_logsnr).to(clean.dtype))
        prediction, to_judge = fork(prediction, self.terms)
        errors = self.objective.errors(prediction, clean, epsilon, half_logsnr, batch.loss_weights)
        losses = self.objective.weight(half_logsnr) * errors
        if not self.training:
            return validation_scalars(losses, batch)
        scalars = training_scalars(losses, batch)
        if early is not None:
            errors = self.objective.errors(early, clean, epsilon, half_logsnr)
            scalars = with_early_loss(scalars, (self.objective.weight(half_logsnr) * errors).mean())
        if not self.terms:
            return scalars
        estimate = clean_from(to_judge, self.objective.target_mix(half_logsnr), noisy, half_logsnr)
        judged = Judged(batch.images, batch.keys, estimate, (-half_logsnr).sigmoid(), shared=examples.shared)
        return with_terms(scalars, self.terms, judged)

    def _warp_probability(self) -> float | Tensor:
        if self.warp_control:
            return self.warp_control.probability
        augment = self.spec.conditioning.augment
        return 0.0 if augment == "auto" else augment

    def _noise_levels(self, batch: Batch, offsets: Tensor) -> Tensor:
        """Return each example's half log-SNR, from [n] uniform `offsets`.

        Each position of the global batch has its own slice of the distribution, which lowers the variance of the loss
        (Kingma et al., 2021, arXiv 2107.00630).
        """
        quantile = (batch.positions + offsets) / batch.global_size
        first = self.backbone.first_trained_quantile
        quantile = first + (1 - first) * quantile
        return self.objective.training_half_logsnr(quantile.clamp(QUANTILE_MARGIN, 1 - QUANTILE_MARGIN))

    def predictor(
        self, condition: Condition, drop_condition: Tensor, sampling: SamplingOptions | None = None
    ) -> Predictor:
        """Return the backbone as a function of noisy images and their levels, under any guidance from within."""
        tuned = self._internally_guided(condition, drop_condition, sampling)
        if sampling is None or sampling.domain_guidance == 1:
            return tuned
        # Domain guidance (Zhong et al., 2025, arXiv 2504.01521). The clean image is affine in a prediction, so
        # guiding either is the same.
        with _adapters_off(self):
            of_base = _adapters_off(self)(self._internally_guided(condition, drop_condition, sampling))
        return apply_guidance(tuned, of_base, sampling.domain_guidance, sampling.guidance_interval)

    def _internally_guided(
        self, condition: Condition, drop_condition: Tensor, sampling: SamplingOptions | None
    ) -> Predictor:
        of_heads = self._predictor_of_heads(condition, drop_condition, sampling)

        def predict(noisy: Tensor, half_logsnr: Tensor) -> Tensor:
            full, early = split_heads(of_heads(noisy, half_logsnr))
            if early is None or sampling is None:
                return full
            return guide_internally(full, early, half_logsnr, sampling.internal_guidance, sampling.guidance_interval)

        return predict

    def _predictor_of_heads(
        self, condition: Condition, drop_condition: Tensor, sampling: SamplingOptions | None = None
    ) -> Predictor:
        """Return the backbone's own call, with the condition encoded once."""
        encoded = self.conditioner.encode(condition, drop_condition)

        def predict(noisy: Tensor, half_logsnr: Tensor) -> Tensor:
            network_input, time = self.objective.precondition(noisy, half_logsnr)
            images = NoisyImages(noisy, half_logsnr, network_input, time)
            if sampling is None:
                return self.backbone.predict(images, encoded)
            return self.backbone.predict_to_sample(images, encoded, sampling)

        return predict

    def sample(
        self,
        batch_size: int = 1,
        *,
        seed: int = 0,
        label: str | int | None = None,
        prompt: str | None = None,
        sampler: str | None = None,
        steps: int | None = None,
        guidance: float | None = None,
        input: Picture | None = None,
        mask: Picture | None = None,
        input_scale: float | None = None,
    ) -> Tensor:
        """Return [batch_size, channels, height, width] in 0..1, on the CPU. Image i depends on the seed and i alone.

        An image-to-image model takes an `input` of any size, and for inpainting a `mask`. Each is a path, a PIL image,
        or [channels, height, width] in 0..1.
        """
        given = Layer.checked({"sampler": sampler, "sample_steps": steps, "guidance": guidance}, (SamplingOptions,))
        asked = {
            "class_": None if label is None else [str(label)],
            "prompt": None if prompt is None else [prompt],
            "input": None if input is None else name_of(input),
            "input_scale": input_scale,
        }
        conditions = Layer.checked(asked, (ConditionRequest,)).section(ConditionRequest)
        sampling = self.spec.sampling_with(given.section(SamplingOptions))
        request = plan_samples(self, batch_size, seed, sampling, conditions)
        if input is not None:
            return sample_all_from_input(self, request, read_input(self.spec, input, mask), input_scale)
        if mask is not None:
            raise TrainerError("A mask needs an input.")
        return sample_all(self, replace(request, all_channels=True))

    @property
    def noise_shape(self) -> Shape:
        """The shape of one example in the space where noise is added."""
        return self.codec.encoded_shape(self.spec.image.shape)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def groups(self) -> dict[str, nn.Module]:
        """Return the modules that train, by the names of their parameter groups."""
        return {name: module for part in self._parts for name, module in part.groups().items()}

    def with_spec(self, spec: ModelSpec) -> "DiffusionModel":
        """Return a model of the very same parts under another description."""
        return DiffusionModel(spec, self.backbone, self.objective, self.codec, self.conditioner).train(self.training)

    def with_terms(self, terms: Sequence[LossTerm], labeller: Labeller | None = None) -> "DiffusionModel":
        """Return a model of the very same parts that also trains on these terms."""
        return DiffusionModel(self.spec, self.backbone, self.objective, self.codec, self.conditioner, terms, labeller)

    def train(self, mode: bool = True) -> Self:  # noqa: FBT001, FBT002
        """Set the mode of the modules that train. The others stay in evaluation mode."""
        self.training = mode
        trained = self.groups().values()
        for module in self.children():
            module.train(mode and module in trained)
        return self

    def compile(self, *arguments: Any, **options: Any) -> None:
        """Compile only the network, which has all of the work and none of the integer hashing or the strings."""
        self.network.compile(*arguments, **options)

    def state_dict(self, *arguments: Any, **options: Any) -> dict[str, Any]:  # type: ignore[override]
        """Return all the tensors, or only those that train if the rest are a base model's."""
        state = super().state_dict(*arguments, **options)
        if not self.spec.required_base:
            return state
        return {name: state[name] for name, each in self.named_parameters() if each.requires_grad or is_auxiliary(name)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:  # noqa: FBT001, FBT002
        return super().load_state_dict(state_dict, strict and not self.spec.required_base, assign)


@contextmanager
def _adapters_off(model: nn.Module) -> Iterator[None]:
    """Scale the model's LoRA adapters to nothing during the block. Disabling them would also freeze them."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    try:
        for layer in layers:
            layer.scale_layer(0)
        yield
    finally:
        for layer in layers:
            layer.unscale_layer()
