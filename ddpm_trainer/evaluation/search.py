"""Scoring a model as it is asked for, or searching for its best length of average and weight of autoguidance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor, nn

from ddpm_trainer.config.section import Values
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.scoring import sample_bytes
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.models.sampling import SampleRequest
from ddpm_trainer.weights.autoguidance import apply_ema_length, open_guide, with_guide
from ddpm_trainer.weights.load import Opened
from ddpm_trainer.weights.options import GuideFlags, WeightFlags

_LENGTHS, _WEIGHTS = (0.02, 0.1, 0.15), (1.2, 1.5, 2.0)


@dataclass(frozen=True)
class Trial:
    choices: Values
    scores: Values
    samples: np.ndarray

    @property
    def row(self) -> Values:
        return self.choices | self.scores


def best(trials: list[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.scores["frechet"])


@dataclass
class Trials:
    """Every trial starts from the same noise, so that their differences are not those of chance.

    The model is opened with the `weights` that are asked for.
    """

    opened: Opened
    drawing: SampleRequest
    weights: WeightFlags
    guiding: GuideFlags
    score: Callable[[np.ndarray], Values]
    distributed: Distributed

    def as_asked(self) -> Trial:
        return self._try(self.weights.ema_length, with_guide(self.drawing, self.opened, self.guiding))

    def search(self) -> tuple[list[Trial], list[Trial]]:
        """Lengths without guidance, and then weights at the best length. What a flag has fixed is not searched."""
        model, (guide, weights) = self.opened.model, self._guide_and_weights()  # first, since it may be missing

        def announced(length: float | None, drawing: SampleRequest) -> Trial:
            self.distributed.say(
                f"Trying --ema-length {length or 'as tracked'}, --autoguidance {drawing.autoguidance:g}"
            )
            return self._try(length, drawing)

        plain, kept = [announced(self.weights.ema_length, self.drawing)], _copy_of_weights(model)
        for each in _LENGTHS if self.opened.checkpoint and not self.weights.model_fields_set else ():
            apply_ema_length(self.opened, each)
            plain.append(announced(each, self.drawing))
            kept = _copy_of_weights(model) if best(plain) is plain[-1] else kept
        model.load_state_dict(kept)
        length = best(plain).choices["ema_length"]
        return plain, [announced(length, replace(self.drawing, guide=guide, autoguidance=each)) for each in weights]

    def _guide_and_weights(self) -> tuple[DiffusionModel | None, Sequence[float]]:
        asked = self.guiding.autoguidance
        if asked == 1:
            return None, ()
        try:
            return open_guide(self.opened, self.guiding.guide), _WEIGHTS if asked is None else [asked]
        except TrainerError as error:
            if self.guiding.model_fields_set:
                raise
            self.distributed.warn(f"The search leaves out guidance. {error}")
            return None, ()

    def _try(self, length: float | None, drawing: SampleRequest) -> Trial:
        """The model has the weights of that length already."""
        groups = self.distributed.share_out(
            "drawing", drawing.groups(), partial(sample_bytes, self.opened.model, drawing)
        )
        samples = np.concatenate(groups)
        scores = self.distributed.on_main(lambda: self.score(samples))
        return Trial({"ema_length": length, "autoguidance": drawing.autoguidance}, scores, samples)


def _copy_of_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
