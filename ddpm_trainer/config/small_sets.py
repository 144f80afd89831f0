"""The defaults that keep a network from copying images that it is to see many times. docs/small-sets.md has figures."""

import math

from ddpm_trainer.config.flat import FlatSettings

# Both remedies blur, so they begin only above the epochs at which copies appear. Each doubling then adds a step.
_EPOCHS_WITHOUT_REMEDIES = 1000
_DROPOUT_PER_DOUBLING, _MOST_DROPOUT = 0.05, 0.25  # EDM has 0.25 for 15,000 animal faces
_AUGMENT_PER_DOUBLING, _MOST_AUGMENT = 0.1, 0.3  # at which one example in eight is still unwarped


def small_set_defaults(planned_epochs: float, *, can_warp: bool) -> FlatSettings:
    """Return the dropout and the augmentation for a run that is to see each image that many times."""
    doublings = max(0, math.ceil(math.log2(planned_epochs / _EPOCHS_WITHOUT_REMEDIES)))
    return {
        "dropout": round(min(_MOST_DROPOUT, _DROPOUT_PER_DOUBLING * doublings), 2),
        "augment": round(min(_MOST_AUGMENT, _AUGMENT_PER_DOUBLING * doublings), 2) if can_warp else 0.0,
    }
