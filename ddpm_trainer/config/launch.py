"""Settings of one launch: where it begins and pauses, how it uses the machine, and what it saves and logs."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from ddpm_trainer.config.section import AUTO, DERIVED, TRANSIENT, PathText, Section
from ddpm_trainer.errors import TrainerError

Precision = Literal["no", "bf16", "fp16"]
Threads = Annotated[int, Field(gt=0, le=4096)]
DeviceType = Literal["cpu", "cuda", "mps"]


def _milestone_or_path(value: Any) -> Any:
    """Read a milestone's number as text, as the flag gives it."""
    return str(value) if isinstance(value, int) else value


class LaunchOptions(Section):
    """This launch"""

    resume: Annotated[PathText | None, BeforeValidator(_milestone_or_path), TRANSIENT] = None
    """Go on from this milestone number or checkpoint file. Default: the newest in the run folder."""
    stop_at_step: Annotated[PositiveInt | None, TRANSIENT] = None
    """Pause after this step. The schedule is unchanged."""
    stop_after_minutes: Annotated[PositiveFloat | None, TRANSIENT] = None
    """Pause after this long. The schedule is unchanged."""
    accumulate: Annotated[int, Field(gt=0, le=100_000)] = 1
    """Micro-batches per process and step: less memory, the same batch. Default: as few as fit a GPU, and 1 on a CPU."""
    threads: Threads | None = None
    """CPU threads per process. Default: the cores, shared out."""
    mixed_precision: Annotated[Precision, TRANSIENT] = AUTO
    """no is fp32. Default: the launcher's bf16 or fp16; else bf16 where the device has it, for a run that began on a
    GPU or has the photo recipe."""
    preferred_precision: Annotated[Literal["no", "bf16"], DERIVED] = "no"
    """That of launches that name none, on a device that has it."""
    device: Annotated[DeviceType | None, TRANSIENT] = None
    """The kind of device to train on. Default: a GPU if there is one."""
    capture: bool = False
    """Run each step as one CUDA graph, if its first replays agree with eager steps."""
    compile: bool = False
    """Use torch.compile."""
    deterministic: bool = False
    """Use only kernels that repeat bit for bit. A CPU needs no such switch."""
    timeout: Annotated[PositiveFloat, TRANSIENT] = 1800.0
    """Seconds that a process waits for the others' gradients."""
    dry_run: Annotated[bool, TRANSIENT] = False
    """Print the resolved plan and write nothing."""

    def resolved(self, launcher_precision: str, *, has_bf16: bool, is_new: bool, on_gpu: bool) -> "LaunchOptions":
        """`has_bf16` on a device that has it natively, and `is_new` for a new run on our data."""
        named = named_precision(self.mixed_precision, launcher_precision)
        stored = "bf16" if is_new and on_gpu and has_bf16 else self.preferred_precision
        stored = "no" if is_new and named not in (None, "bf16") else stored
        return self.but(mixed_precision=named or (stored if has_bf16 else "no"), preferred_precision=stored)


class DeviceOptions(Section):
    """The device"""

    mixed_precision: Precision | None = None
    """Run the network in bf16 or fp16; no is fp32. Default: the launcher's, or fp32."""
    device: DeviceType | None = None
    """The kind of device to use. Default: a GPU if there is one."""

    def precision(self, launcher_precision: str) -> str:
        """Return the precision of `sample` or `evaluate`."""
        return named_precision(self.mixed_precision, launcher_precision) or "no"


def named_precision(given: Precision | None, launcher_precision: str) -> str | None:
    """Return the precision that our flag or the launcher's names. The launcher says "no" when it was told nothing."""
    if launcher_precision not in get_args(Precision) and not given:
        raise TrainerError(f"Mixed precision {launcher_precision} is not supported; there are bf16 and fp16.")
    return given or (None if launcher_precision == "no" else launcher_precision)


class OutputOptions(Section):
    """What is saved and logged"""

    save_every: PositiveInt | None = None
    """Steps between milestones. Default: about a fifth of a short run."""
    keep: PositiveInt | None = None
    """Milestones to keep, besides the last from before the run began to copy. Default: all."""
    keep_best: bool = False
    """Spare from --keep the best milestone, by its Frechet distance, or without scores by its held-out loss."""
    save_minutes: NonNegativeFloat = 10.0
    """Minutes between rolling saves to model-last.pt; 0 is never."""
    num_samples: Annotated[int, Field(ge=0, le=10_000)] = 25
    """Images in a grid; 0 is no grids, and no check for copies until `export`.
    Default: the recipe's, or else 25, or to suit the classes or the prompts."""
    sample_every: NonNegativeInt = 0
    """Steps between previews, which add to the milestones' grids; 0 is none."""
    wandb: str | None = None
    """Log to this Weights & Biases project; an empty name turns it off again."""
    tensorboard: bool = False
    """Log to TensorBoard, in the run folder."""
