"""Scoring a model as it is asked for, or searching for its best length of average and weight of autoguidance."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ddpm_trainer.checkpoints import load_weights, weights_of
from ddpm_trainer.drawing import Drawing
from ddpm_trainer.evaluation.scoring import draw_bytes
from ddpm_trainer.hindsight import apply_ema_length, open_guide, with_guide
from ddpm_trainer.loading import Opened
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
    """Every trial starts from the same noise, so that their differences are not those of chance."""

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
        asked = self.guiding.autoguidance
        weights = [each for each in (_WEIGHTS if asked is None else [asked]) if each != 1]
        guide = open_guide(self.opened, self.guiding.guide) if weights else None  # first, since it may be missing
        plain = [self._try(length, self.drawing) for length in self._lengths()]
        length = best(plain).choices["ema_length"]
        return plain, [self._try(length, replace(self.drawing, guide=guide, autoguidance=each)) for each in weights]

    def _lengths(self) -> Iterator[float | None]:
        yield self.weights.ema_length
        if not self.weights.model_fields_set and self.opened.checkpoint:
            yield from _LENGTHS

    def _try(self, length: float | None, drawing: Drawing) -> Trial:
        model, place, checkpoint = self.opened
        if length:
            apply_ema_length(self.opened, length)
        elif checkpoint:
            load_weights(model, weights_of(checkpoint, self.weights.weights == "ema"), place)
        groups = self.cluster.share_out("drawing", drawing.groups(), partial(draw_bytes, model, drawing))
        samples = np.concatenate(groups)
        scores = self.cluster.on_main(lambda: self.score(samples))
        return Trial({"ema_length": length, "autoguidance": drawing.autoguidance}, scores, samples)
