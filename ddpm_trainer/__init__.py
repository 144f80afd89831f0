"""Train image diffusion models; stop at any moment and get the same run.

The names in `__all__` are the public API, and docs/library.md describes them. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ddpm_trainer.api.diffusion import Diffusion, load
    from ddpm_trainer.api.images import Images
    from ddpm_trainer.api.trainer import Hook, Trainer
    from ddpm_trainer.errors import TrainerError

__all__ = ["Diffusion", "Hook", "Images", "Trainer", "TrainerError", "load"]

_HOMES = {
    "Diffusion": "api.diffusion",
    "Hook": "api.trainer",
    "Images": "api.images",
    "Trainer": "api.trainer",
    "TrainerError": "errors",
    "load": "api.diffusion",
}


def __getattr__(name: str) -> Any:
    # Importing on first use lets `--help` and a misspelt flag answer without waiting for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
