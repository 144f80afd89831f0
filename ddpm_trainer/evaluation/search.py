"""Scoring a model as it is asked for, or searching for its best EMA length and weight of autoguidance."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddpm_trainer.config.commands import GuideOptions, WeightOptions
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.pictures import Pictures, class_names, draw_to_disk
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
    samples: Pictures
    features: Tensor
    """Only the main process has these and the samples."""

    @property
    def choices(self) -> dict[str, float | None]:
        return {"ema_length": self.ema_length, "autoguidance": self.autoguidance}

    @property
    def row(self) -> dict[str, float | None]:
        """Its entry in scores.json."""
        return self.choices | self.scores

    @property
    def distance(self) -> float:
        return self.scores["frechet"] or 0.0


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

    def search(self) -> tuple[Trial, dict[str, Any]]:
        """Return the best trial of the lengths without guidance, and the entries of scores.json for all trials.

        Weights of guidance are tried at that length. What a flag has fixed is not searched.
        """
        model = self.opened.model
        # All that is needed from the run folder is read first, since a live run may prune it during the trials.
        guidances = self._guidances_to_try()
        mixes = self._mixes_to_try()
        best, best_weights = self._announce_and_run(self.weights.ema_length, None), _copy_of_weights(model)
        rows = [best.row]
        for length, weights in mixes.items():
            model.load_state_dict(weights)
            trial = self._announce_and_run(length, None)
            rows.append(trial.row)
            if trial.distance < best.distance:
                best, best_weights = trial, weights
        model.load_state_dict(best_weights)
        guided = [self._announce_and_run(best.ema_length, autoguidance).row for autoguidance in guidances]
        best_guided = {"best_guided": min(guided, key=lambda row: row["frechet"] or 0.0)} if guided else {}
        return best, {**best_guided, "trials": [*rows, *guided]}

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
        model, distributed = self.opened.model, self.distributed
        pixels = draw_to_disk(partial(sample_bytes, model, request), request, distributed, self.scorer.cache)
        samples = Pictures(pixels, np.arange(len(pixels)), _labels_of(request, model.spec.conditioning.classes))
        features = self.scorer.extractor.of(samples.batches(), len(samples)) if distributed.is_main else torch.empty(0)
        scores = distributed.on_main(lambda: self.scorer.score(features))
        return Trial(length, _weight(autoguidance), scores, samples, features)


def _labels_of(request: SampleRequest, classes: tuple[str, ...]) -> np.ndarray:
    numbers = request.condition_of(range(request.count)).class_ids if classes else None
    return class_names(classes, np.full(request.count, -1) if numbers is None else numbers.numpy())


def _weight(autoguidance: Autoguidance | None) -> float:
    return autoguidance.weight if autoguidance else 1.0


def _copy_of_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
