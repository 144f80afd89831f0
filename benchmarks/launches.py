"""The operations in a step that launch work on a GPU, and those that wait for it. It needs no GPU.

    python -m benchmarks.launches [PATTERN] [--operators]

The real step of a GPU's network runs on fake tensors, which have shapes and no values. Views and allocations launch
nothing. A foreach operation counts once if its tensors suit the fast path, and otherwise once for each. Attention and
the casts of bf16 are the CPU's, which differ a little from CUDA's.
"""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import hide_gpus, model_of, network_size, new_parser, print_table, run_of, silenced, trainer_for
from benchmarks.rehearsal import as_if_on_a_gpu, waits_for_the_device
from benchmarks.synthetic import write_images, write_loss_network
from ddpm_trainer.training.loop import train_step
from ddpm_trainer.training.replica import Replica
from ddpm_trainer.training.updaters import choose_updater

# The network that a GPU gets by default at 64 px. The count does not depend on the size of the batch or of the mixture.
_PLAIN = {"image_size": 64, "widths": "128,256", "patch_size": 2, "res_blocks": 2, "depth": 6, "perceptual": False}
_PLAIN |= {"token_mixer": "attention", "huber_delta": 0, "mixture_clusters": 4, "augment": 0}
_REMEDIES = {"augment": "auto", "dropout": 0.1}
JOBS: dict[str, dict[str, Any]] = {
    "64 px, fp32, Muon": _PLAIN,
    "64 px, bf16, Muon": _PLAIN | {"mixed_precision": "bf16"},
    "64 px, fp32, AdamW": _PLAIN | {"optimizer": "adamw"},
    "64 px, fp32, Muon, warps and dropout": _PLAIN | _REMEDIES,
    "64 px, fp32, Muon, perceptual losses": _PLAIN | {"feature_loss": 0.5, "critic_loss": 0.06, "repa_loss": 2},
    "`256px` recipe, fp32": {"recipe": "256px"},
}
PARTS = ("Draws and loss", "Mixture", "Network", "Backward", "Clip and check", "Optimizer", "EMA")
_IMAGES = 16
_FREE = re.compile(r"(new_)?empty.*|_unsafe_view|lift_fresh")


class Launches(TorchDispatchMode):
    """Counts launches by part of the step and by operator, and waits."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[tuple[str, str]] = Counter()
        self.waits = 0
        self._part = PARTS[0]

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        self.waits += waits_for_the_device(operator, arguments)
        is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
        if operator.namespace == "aten" and not is_view and not _FREE.fullmatch(name):
            self.counts[self._part, name] += _foreach_launches(arguments) if name.startswith("_foreach") else 1
        return operator(*arguments, **(options or {}))

    def of_part(self, part: str) -> int:
        return sum(count for (counted, _), count in self.counts.items() if counted == part)

    def counting(self, function: Callable[..., Any], part: str, then: str | None = None) -> Callable[..., Any]:
        """Return the function, with its launches put down to `part`, and those after it to `then` or as before."""

        def counted(*arguments: Any, **options: Any) -> Any:
            before, self._part = self._part, part
            result = function(*arguments, **options)
            self._part = then or before
            return result

        return counted


def _foreach_launches(arguments: tuple[Any, ...]) -> int:
    """Return 1 if the lists' tensors are of one type, dense, and laid out alike, as CUDA's fast path needs."""
    lists = [each for each in arguments if isinstance(each, list | tuple) and isinstance(each[0], Tensor)]

    def layout(tensor: Tensor) -> list[tuple[int, int]]:
        return [(size, stride if size > 1 else 0) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]

    one_type = len({tensor.dtype for tensor in tree_leaves(lists)}) == 1
    rows = zip(*lists, strict=True)
    is_fast = one_type and all(is_dense(row[0]) and all(layout(each) == layout(row[0]) for each in row) for row in rows)
    return 1 if is_fast else len(lists[0])


def count_launches(flags: Mapping[str, Any], work: Path) -> tuple[int, Launches]:
    """Return the network's size, and the launches of a step after the first."""
    places = {"data": str(write_images(work / "images", _IMAGES, 64)), "out": str(work / "unwritten")}
    if "feature_loss" in flags:
        places["loss_network"] = str(write_loss_network(work / "resnet"))
    with silenced():
        trainer = trainer_for({**flags, **places, "steps": 100, "batch_size": 2, "accumulate": 1, "dry_run": True})
    run, model, launches = run_of(trainer), model_of(trainer), Launches()
    _ = model.backbone.first_trained_quantile  # which is read once, before the first step
    micro_batches = run.feed.peek()
    replica = Replica(model, run.distributed, 0, run.config.launch.mixed_precision, compiled=False)
    with as_if_on_a_gpu():
        updater = choose_updater(run.state, run.distributed)
        updater.begin_step(1, dict.fromkeys(run.state.groups, 1e-3))
    parts = [
        (model.network, "forward", "Network"),
        (updater, "step_optimizer", "Optimizer"),
        (updater, "update_ema", "EMA"),
    ]
    if hasattr(model, "mixture"):
        parts.append((model.mixture, "forward", "Mixture"))
    for owner, method, part in parts:
        setattr(owner, method, launches.counting(getattr(owner, method), part))
    with (
        as_if_on_a_gpu(),
        FakeTensorMode(allow_non_fake_inputs=True),
        patch("torch.utils._foreach_utils._foreach_supported_types", [Tensor, torch.nn.Parameter, FakeTensor]),
        patch("torch.autograd.backward", launches.counting(torch.autograd.backward, "Backward", "Clip and check")),
    ):
        for _ in range(2):  # the first makes the optimizer's state
            Launches.__init__(launches)
            with launches:
                train_step(replica, updater, run.config.update.clip_grad, micro_batches, run.state.groups)
    return network_size(trainer), launches


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the steps whose name matches")
    parser.add_argument("--operators", action="store_true", help="also list the launches by operator")
    flags = parser.parse_args(arguments)
    hide_gpus()
    with tempfile.TemporaryDirectory() as work:
        found = {name: count_launches(job, Path(work)) for name, job in JOBS.items() if re.search(flags.pattern, name)}
    rows = (
        [name, f"{size / 1e6:.1f}M", *map(str, [*map(each.of_part, PARTS), each.counts.total(), each.waits])]
        for name, (size, each) in found.items()
    )
    print_table(["Step", "Parameters", *PARTS, "Launches", "Waits"], rows)
    if flags.operators:
        for name, (_, each) in found.items():
            for part in PARTS:
                listed = [f"{operator} {count}" for (own, operator), count in each.counts.most_common() if own == part]
                print(f"{name}; {part}: {', '.join(listed)}")


if __name__ == "__main__":
    main()
