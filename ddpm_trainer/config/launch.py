"""Settings of one launch: where it begins and pauses, and how it uses the machine."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, PositiveFloat, PositiveInt

from ddpm_trainer.config.flat import FlatSettings, plain
from ddpm_trainer.config.section import TRANSIENT, PathText, Section
from ddpm_trainer.errors import TrainerError

Precision = Literal["no", "bf16", "fp16"]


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
    accumulate: PositiveInt = 1
    """Micro-batches per process and step: less memory, the same batch."""
    threads: PositiveInt | None = None
    """CPU threads per process. Default: the cores, shared out."""
    mixed_precision: Annotated[Precision | None, TRANSIENT] = None
    """Default: the launcher's."""
    compile: bool = False
    """Use torch.compile."""
    deterministic: bool = False
    """Use only kernels that repeat bit for bit. A CPU needs no such switch."""
    timeout: Annotated[PositiveFloat, TRANSIENT] = 1800.0
    """Seconds that a process waits for the others' gradients."""
    dry_run: Annotated[bool, TRANSIENT] = False
    """Print the resolved plan and write nothing."""


@dataclass(frozen=True)
class LaunchSpec:
    """How this launch runs. `LaunchOptions` describes the fields."""

    stop_at_step: int | None
    stop_after_minutes: float | None
    accumulate: int
    threads: int | None
    """None leaves the number to each machine that the run is launched on."""
    precision: str
    compile: bool
    deterministic: bool
    dry_run: bool

    def to_flat(self) -> FlatSettings:
        """Return the settings that later launches keep."""
        return plain(
            accumulate=self.accumulate, threads=self.threads, compile=self.compile, deterministic=self.deterministic
        )


def resolve_launch(options: LaunchOptions, launcher_precision: str) -> LaunchSpec:
    precision = options.mixed_precision or launcher_precision
    if precision not in get_args(Precision):
        raise TrainerError(f"Mixed precision {precision} is not supported; there are bf16 and fp16.")
    return LaunchSpec(
        stop_at_step=options.stop_at_step,
        stop_after_minutes=options.stop_after_minutes,
        accumulate=options.accumulate,
        threads=options.threads,
        precision=precision,
        compile=options.compile,
        deterministic=options.deterministic,
        dry_run=options.dry_run,
    )
