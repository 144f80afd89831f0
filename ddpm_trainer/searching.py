"""Scoring a model as it is asked for, or searching for its best length of average and weight of autoguidance."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor, nn

from ddpm_trainer.drawing import Drawing
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.scoring import draw_bytes
from ddpm_trainer.hindsight import apply_ema_length, open_guide, with_guide
from ddpm_trainer.loading import Opened
from ddpm_trainer.model import DiffusionModel
from ddpm_trainer.settings import Values
from ddpm_trainer.training.cluster import Cluster
from ddpm_trainer.weight_flags import GuideFlags, WeightFlags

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
    drawing: Drawing
    weights: WeightFlags
    guiding: GuideFlags
    score: Callable[[np.ndarray], Values]
    cluster: Cluster

    def as_asked(self) -> Trial:
        return self._try(self.weights.ema_length, with_guide(self.drawing, self.opened, self.guiding))

    def search(self) -> tuple[list[Trial], list[Trial]]:
        """Lengths without guidance, and then weights at the best length. What a flag has fixed is not searched."""
        model, (guide, weights) = self.opened.model, self._guide_and_weights()  # first, since it may be missing

        def announced(length: float | None, drawing: Drawing) -> Trial:
            self.cluster.say(f"Trying --ema-length {length or 'as tracked'}, --autoguidance {drawing.autoguidance:g}")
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
            self.cluster.warn(f"The search leaves out guidance. {error}")
            return None, ()

    def _try(self, length: float | None, drawing: Drawing) -> Trial:
        """The model has the weights of that length already."""
        groups = self.cluster.share_out("drawing", drawing.groups(), partial(draw_bytes, self.opened.model, drawing))
        samples = np.concatenate(groups)
        scores = self.cluster.on_main(lambda: self.score(samples))
        return Trial({"ema_length": length, "autoguidance": drawing.autoguidance}, scores, samples)


def _copy_of_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
