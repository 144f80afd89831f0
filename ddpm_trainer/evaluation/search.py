"""Scoring a model as it is asked for, or searching for its best EMA length and weight of autoguidance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor, nn

from ddpm_trainer.config.commands import GuideOptions, WeightOptions
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.scoring import Scorer, Scores, sample_bytes
from ddpm_trainer.models.sampling import Autoguidance, SampleRequest
from ddpm_trainer.weights.history import open_autoguidance, open_guide
from ddpm_trainer.weights.load import LoadedModel
from ddpm_trainer.weights.posthoc_ema import mix_ema_lengths

_EMA_LENGTHS = (0.02, 0.1, 0.15)
_AUTOGUIDANCE_WEIGHTS = (1.2, 1.5, 2.0)


@dataclass(frozen=True)
class Trial:
    """One set of samples, with what it was made with and how it scored."""

    ema_length: float | None
    """None is the checkpoint's own weights."""
    autoguidance: float
    scores: Scores
    samples: np.ndarray

    @property
    def choices(self) -> dict[str, float | None]:
        return {"ema_length": self.ema_length, "autoguidance": self.autoguidance}

    @property
    def row(self) -> dict[str, float | None]:
        """Its entry in scores.json."""
        return self.choices | self.scores


def best(trials: Sequence[Trial]) -> Trial:
    """Return the trial with the lowest Frechet distance."""
    return min(trials, key=lambda trial: trial.scores["frechet"] or 0.0)


@dataclass(frozen=True)
class Trials:
    """Samples and scores one model several times. All start from the same noise, so differences are not chance."""

    opened: LoadedModel
    """With the `weights` that are asked for."""
    request: SampleRequest
    weights: WeightOptions
    guiding: GuideOptions
    scorer: Scorer
    distributed: Distributed

    def as_asked(self) -> Trial:
        return self._run(self.weights.ema_length, open_autoguidance(self.opened, self.guiding))

    def search(self) -> tuple[list[Trial], list[Trial]]:
        """Return the trials of lengths without guidance, and those of weights at the best length.

        What a flag has fixed is not searched.
        """
        model = self.opened.model
        # All that is needed from the run folder is read first, since a live run may prune it during the trials.
        guidances = self._guidances_to_try()
        mixes = self._mixes_to_try()
        unguided = [self._announce_and_run(self.weights.ema_length, None)]
        best_weights = _copy_of_weights(model)
        for length, weights in mixes.items():
            model.load_state_dict(weights)
            unguided.append(self._announce_and_run(length, None))
            if best(unguided) is unguided[-1]:
                best_weights = weights
        model.load_state_dict(best_weights)
        best_length = best(unguided).ema_length
        return unguided, [self._announce_and_run(best_length, autoguidance) for autoguidance in guidances]

    def _mixes_to_try(self) -> dict[float, dict[str, Tensor]]:
        if self.opened.checkpoint is None or self.weights.are_chosen:
            return {}
        return dict(zip(_EMA_LENGTHS, mix_ema_lengths(self.opened, _EMA_LENGTHS), strict=True))

    def _guidances_to_try(self) -> list[Autoguidance]:
        asked = self.guiding.autoguidance
        if asked == 1:
            return []
        try:
            guide = open_guide(self.opened, self.guiding.guide)
        except TrainerError as error:
            if self.guiding.given_keys():
                raise
            self.distributed.warn(f"The search leaves out guidance. {error}")
            return []
        return [Autoguidance(guide, weight) for weight in (_AUTOGUIDANCE_WEIGHTS if asked is None else [asked])]

    def _announce_and_run(self, length: float | None, autoguidance: Autoguidance | None) -> Trial:
        self.distributed.say(f"Trying --ema-length {length or 'as tracked'}, --autoguidance {_weight(autoguidance):g}")
        return self._run(length, autoguidance)

    def _run(self, length: float | None, autoguidance: Autoguidance | None) -> Trial:
        """Sample and score. The model has the weights of that length already."""
        request = replace(self.request, autoguidance=autoguidance)
        sample = partial(sample_bytes, self.opened.model, request)
        samples = np.concatenate(self.distributed.share_out("drawing", request.batches(), sample))
        scores = self.distributed.on_main(lambda: self.scorer.score(samples))
        return Trial(length, _weight(autoguidance), scores, samples)


def _weight(autoguidance: Autoguidance | None) -> float:
    return autoguidance.weight if autoguidance else 1.0


def _copy_of_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
