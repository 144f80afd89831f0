"""Whether a score was computed as published ones are. docs/paper-scores.md describes the protocols."""

import hashlib
from pathlib import Path

from ddpm_trainer.config.scores import STANDARD_COUNT, STANDARD_FEATURES, EvaluateOptions, is_inception
from ddpm_trainer.core.hub import model_file

# How the SHA-256 of each published file begins. Inception's is in that file's name.
_INCEPTION_HASH = "6726825d"
_DINOV2_LARGE_HASH = "399fba97a95f22c3"


def departures(options: EvaluateOptions, features: str, samples: int, real: int, all_real: int) -> list[str]:
    """Return each way in which a score departs from its protocol. With none, it compares with published figures."""
    assert options.protocol is not None
    has_the_weights = features == STANDARD_FEATURES[options.protocol] or _is_the_published_file(features)
    found = {
        f"it is of {samples:,} samples, not {STANDARD_COUNT:,}": samples != STANDARD_COUNT,
        f"it is against {real:,} real images, not all {all_real:,}": real != all_real,
        "the weights of --features are not the published file": not has_the_weights,
        "it is the best of a search on these very samples": options.search,
    }
    return [text for text, departs in found.items() if departs]


def _is_the_published_file(features: str) -> bool:
    try:
        path = Path(features) if is_inception(features) else model_file(features, "model.safetensors")[1]
    except OSError:  # the model is in another format
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest().startswith((_INCEPTION_HASH, _DINOV2_LARGE_HASH))
