"""A user's network: built from `--network FILE.py:CLASS`, and called once to name a mistake before any training.

This is the one place where we run a user's file. Its name comes only from a command or from a call of `load`. A run
stores the name of the class alone, so no checkpoint, config or export can make code run.
"""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.networks import KindOptions
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.core.randomness import keeping_globals
from ddpm_trainer.core.text import hash_of
from ddpm_trainer.errors import TrainerError, did_you_mean, first_line
from ddpm_trainer.models.backbones import NetworkBackbone, NoisyImages
from ddpm_trainer.networks.layers import NetworkShape

_TRIAL_IMAGES = 2
_TRIAL_TIME = 500.0


class NeedsOwnNetwork(TrainerError):
    """A stored model is of a user's network, and its code has not been named."""


@dataclass(frozen=True)
class NetworkFile:
    """A class in a Python file, or a function there that returns a network."""

    path: Path
    name: str

    @classmethod
    def named(cls, text: str) -> "NetworkFile":
        """Read FILE.py:CLASS. Nothing is imported yet."""
        file, _, name = text.rpartition(":")
        path = Path(file).expanduser().absolute()
        if path.suffix != ".py" or not name.isidentifier():
            raise TrainerError(f"Bad --network, {text!r}: name a network of your own as FILE.py:CLASS.")
        if not path.is_file():
            raise TrainerError(f"Bad --network, {text!r}: there is no file {path}.")
        return cls(path, name)

    def build(self, shape: NetworkShape) -> nn.Module:
        """Return a new network. Of the facts about the data, it is given those that it has a parameter for."""
        builder = self._builder
        facts: dict[str, Any] = {"in_channels": shape.in_channels, "out_channels": shape.out_channels}
        facts["image_size"] = shape.height if shape.height == shape.width else (shape.height, shape.width)
        facts |= {"num_classes": shape.classes} if shape.classes else {}
        wanted = {key: value for key, value in facts.items() if key in inspect.signature(builder).parameters}
        call = f"{self.name}({', '.join(f'{key}={value}' for key, value in wanted.items())})"
        with self._explaining(f"{call} fails"):
            network = builder(**wanted)
        if not isinstance(network, nn.Module):
            raise TrainerError(f"{call} must give an nn.Module, and it gave a {type(network).__name__}.")
        return network

    @cached_property
    def _builder(self) -> Callable[..., Any]:
        spec = spec_from_file_location(f"network_{hash_of(str(self.path), digits=8)}", self.path)
        assert spec and spec.loader
        module = sys.modules[spec.name] = module_from_spec(spec)  # dataclasses and torch.compile look for it there
        if str(self.path.parent) not in sys.path:
            sys.path.insert(0, str(self.path.parent))  # so that it imports its neighbours, as a script would
        with self._explaining(f"Importing {self.path} fails"):
            spec.loader.exec_module(module)
        builder: Any = getattr(module, self.name, None)
        if not callable(builder) or isinstance(builder, nn.Module):
            hint = did_you_mean(self.name, vars(module).keys() - {self.name})
            raise TrainerError(f"{self.path} has no class or function {self.name}.{hint}")
        return builder

    @contextmanager
    def _explaining(self, failure: str) -> Iterator[None]:
        """Turn whatever the user's code raises into one line, which says where in their file it happened."""
        try:
            yield
        except (Exception, SystemExit) as error:  # a script that parses its own flags exits
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f" at line {frame.lineno}" for frame in frames if frame.filename == str(self.path)]
            raise TrainerError(
                f"{failure}{''.join(lines[-1:])}: {type(error).__name__}: {first_line(error)}"
            ) from error


OwnNetwork = NetworkFile | nn.Module
"""A user's network: still to be built, or as their program has built it."""


def network_for(stored: Layer, offered: Sequence[OwnNetwork], source: object) -> OwnNetwork | None:
    """Return the one of the offered networks that a stored model was trained with, or None if it needs none."""
    kind = stored.section(KindOptions)
    if kind.kind == "module":
        raise TrainerError(f"{source} is of a module of your own, with its own loss, so only your code can sample it.")
    if (name := kind.own_network) is None:
        return None
    fitting = [each for each in dict.fromkeys(offered) if isinstance(each, NetworkFile) and each.name == name]
    if len(fitting) > 1:
        raise TrainerError(
            f"Both {fitting[0].path} and {fitting[1].path} have a {name}, so {source} may be of either. "
            "Give one --network at a time."
        )
    if not fitting and len(offered) != 1:
        raise NeedsOwnNetwork(
            f"{source} is of {name}, a network of your own. Name its code with --network FILE.py:{name}, "
            "or with network= in load."
        )
    return (fitting or offered)[0]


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
