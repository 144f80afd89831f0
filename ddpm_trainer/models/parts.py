"""What a backbone, a codec, a conditioner and a loss have in common."""

from torch import nn


class Part:
    """A part of a diffusion model. It is not an nn.Module itself, but hands its modules to the model by name.

    So a tensor's name in a checkpoint does not depend on how the parts are nested or wrapped.
    """

    def modules(self) -> dict[str, nn.Module]:
        """Return all of its modules, by the names that prefix their tensors in checkpoints."""
        return {}

    def groups(self) -> dict[str, nn.Module]:
        """Return those that train, by the names of their parameter groups. The others stay in evaluation mode."""
        return {}
