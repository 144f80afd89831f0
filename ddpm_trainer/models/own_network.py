"""A user's network as a backbone, and the trial call that names a mistake in it before any training."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ddpm_trainer.core.batch import Condition
from ddpm_trainer.core.randomness import keeping_globals
from ddpm_trainer.errors import TrainerError, first_line
from ddpm_trainer.models.backbones import NetworkBackbone, NoisyImages
from ddpm_trainer.models.network_file import NetworkFile, OwnNetwork
from ddpm_trainer.networks.layers import NetworkShape

_TRIAL_IMAGES = 2
_TRIAL_TIME = 500.0


class OwnBackbone(NetworkBackbone):
    """A module whose `forward(x, t)` is the prediction. Any labels, and then any inputs, are further arguments."""

    def __init__(self, network: OwnNetwork, shape: NetworkShape, input_channels: int) -> None:
        """`input_channels` are those of `shape.in_channels` that are the inputs', and so not in x."""
        if isinstance(network, NetworkFile):
            network = network.build(replace(shape, in_channels=shape.in_channels - input_channels))
        super().__init__(network)
        self._shape = shape
        self._input_channels = input_channels
        self._name = type(network).__name__
        self._unused_arguments = self._check_signature()
        self._try_it()

    def predict(self, images: NoisyImages, condition: Condition) -> Tensor:
        return self._call(images.network_input, images.time, condition)

    def _call(self, x: Tensor, t: Tensor, condition: Condition) -> Any:
        conditions = []
        if condition.class_ids is not None:
            conditions.append(condition.class_ids % (self._shape.classes + 1))  # which takes ANY_CLASS to the last
        if condition.input_channels is not None:
            conditions.append(condition.input_channels)
        output = self._network(x, t, *conditions, *self._unused_arguments)
        return getattr(output, "sample", output)  # diffusers' networks wrap their tensor

    @property
    def _call_as_text(self) -> str:
        names = ["x", "t", *["labels"] * bool(self._shape.classes), *["inputs"] * bool(self._input_channels)]
        return f"forward({', '.join(names)})"

    def _check_signature(self) -> tuple[None, ...]:
        """Return a None for the `condition` of a network that insists on one, if the data has none."""
        signature = inspect.signature(self._network.forward)
        conditions = bool(self._shape.classes) + bool(self._input_channels)
        for unused in [()] if conditions else [(), (None,)]:
            try:
                signature.bind(*range(2 + conditions), *unused)
            except TypeError:
                continue
            return unused
        raise TrainerError(
            f"{self._name} has forward({', '.join(signature.parameters)}), and on this data it is called as "
            f"{self._call_as_text}."
        )

    def _try_it(self) -> None:
        """Call the network once. Its mode, its running statistics and the global generators stay as they were."""
        shape, network = self._shape, self._network
        device = next(network.parameters(), torch.empty(0)).device

        def images(channels: int) -> Tensor:
            return torch.zeros(_TRIAL_IMAGES, channels, shape.height, shape.width, device=device)

        x, t = images(shape.in_channels - self._input_channels), torch.full([_TRIAL_IMAGES], _TRIAL_TIME, device=device)
        condition = Condition(
            class_ids=torch.tensor([0, shape.classes], device=device) if shape.classes else None,
            input_channels=images(self._input_channels) if self._input_channels else None,
        )
        modes = {module: module.training for module in network.modules()}
        try:
            with torch.no_grad(), keeping_globals():
                network.eval()
                output = self._call(x, t, condition)
        except Exception as error:  # the user's own code may raise anything
            raise TrainerError(
                f"{self._name}.{self._call_as_text} fails: {first_line(error)}. {self._describe(x, condition)}"
            ) from error
        finally:
            for module, mode in modes.items():
                module.training = mode

        wanted = list(images(shape.out_channels).shape)
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        if found != wanted:
            raise TrainerError(
                f"{self._name}.{self._call_as_text} must return a tensor of the images' shape, {wanted}, and it "
                f"returned {found}."
            )

    def _describe(self, x: Tensor, condition: Condition) -> str:
        phrases = [f"x of shape {list(x.shape)}", f"t as floats of shape [{len(x)}]"]
        if classes := self._shape.classes:
            phrases.append(f"labels from 0 to {classes}, where {classes} stands for a hidden label")
        if condition.input_channels is not None:
            phrases.append(f"inputs of shape {list(condition.input_channels.shape)}")
        return f"It was given {'; '.join(phrases)}."
