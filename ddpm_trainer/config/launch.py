"""Settings of one launch: where it begins and pauses, and how it uses the machine."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, PositiveFloat, PositiveInt

from ddpm_trainer.config.flat import FlatSettings, plain
from ddpm_trainer.config.section import DERIVED, TRANSIENT, PathText, Section
from ddpm_trainer.errors import TrainerError

Precision = Literal["no", "bf16", "fp16"]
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
    accumulate: PositiveInt = 1
    """Micro-batches per process and step: less memory, the same batch."""
    threads: PositiveInt | None = None
    """CPU threads per process. Default: the cores, shared out."""
    mixed_precision: Annotated[Precision | None, TRANSIENT] = None
    """no is fp32. Default: the launcher's bf16 or fp16; else bf16 for a run that began on a GPU that has it."""
    bf16_by_default: Annotated[bool, DERIVED] = False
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


class DeviceOptions(Section):
    """The device"""

    mixed_precision: Precision | None = None
    """Run the network in bf16 or fp16; no is fp32. Default: the launcher's, or fp32."""
    device: DeviceType | None = None
    """The kind of device to use. Default: a GPU if there is one."""

    def precision(self, launcher_precision: str) -> str:
        """Return the precision of `sample` or `evaluate`."""
        return named_precision(self.mixed_precision, launcher_precision) or "no"


@dataclass(frozen=True)
class LaunchSpec:
    """How this launch runs. `LaunchOptions` describes the fields."""

    stop_at_step: int | None
    stop_after_minutes: float | None
    accumulate: int
    threads: int | None
    """None leaves the number to each machine that the run is launched on."""
    precision: str
    bf16_by_default: bool
    """Whether launches that name no precision take bf16, on a GPU that has it."""
    capture: bool
    compile: bool
    deterministic: bool
    dry_run: bool

    def to_flat(self) -> FlatSettings:
        """Return the settings that later launches keep."""
        return plain(
            accumulate=self.accumulate,
            threads=self.threads,
            bf16_by_default=self.bf16_by_default,
            capture=self.capture,
            compile=self.compile,
            deterministic=self.deterministic,
        )


def named_precision(given: Precision | None, launcher_precision: str) -> str | None:
    """Return the precision that our flag or the launcher's names. The launcher says "no" when it was told nothing."""
    if launcher_precision not in get_args(Precision) and not given:
        raise TrainerError(f"Mixed precision {launcher_precision} is not supported; there are bf16 and fp16.")
    return given or (None if launcher_precision == "no" else launcher_precision)


def resolve_launch(options: LaunchOptions, launcher_precision: str, *, has_bf16: bool, is_new_job: bool) -> LaunchSpec:
    """`has_bf16` on a GPU that has it natively, and `is_new_job` for a new run of a built-in model."""
    named = named_precision(options.mixed_precision, launcher_precision)
    bf16_by_default = (has_bf16 and named in (None, "bf16")) if is_new_job else options.bf16_by_default
    precision = named or ("bf16" if bf16_by_default and has_bf16 else "no")
    return LaunchSpec(
        stop_at_step=options.stop_at_step,
        stop_after_minutes=options.stop_after_minutes,
        accumulate=options.accumulate,
        threads=options.threads,
        precision=precision,
        bf16_by_default=bf16_by_default,
        capture=options.capture,
        compile=options.compile,
        deterministic=options.deterministic,
        dry_run=options.dry_run,
    )
