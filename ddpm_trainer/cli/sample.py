"""Draw images. Image i depends only on the seed and i; under `accelerate launch` the processes share the work."""

from collections.abc import Sequence
from pathlib import Path

from ddpm_trainer.cli.flags import Positional, parse
from ddpm_trainer.config.commands import SampleOptions
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.weights import GuideOptions, WeightOptions
from ddpm_trainer.errors import TrainerError

_SECTIONS = (SampleOptions, ConditionRequest, SamplingOptions, WeightOptions, GuideOptions)
_RUN = Positional("run", "a run folder, a checkpoint, an export, or a diffusers pipeline by name or path")


def run(arguments: Sequence[str]) -> None:
    flags = Layer.checked(parse("sample", __doc__, _SECTIONS, arguments, _RUN), _SECTIONS)
    options = flags.section(SampleOptions)
    if options.out is None:
        raise TrainerError("Say where to write, with --out DIR.")
    out = Path(options.out)
    if out.is_file() or out.suffix.lower() in (".png", ".jpg", ".gif"):
        raise TrainerError(
            f"--out names a folder, not a file such as {options.out}. For one picture of all, add --grid."
        )
    if options.image is None and (options.mask or options.strength):
        raise TrainerError(f"{'--mask' if options.mask else '--strength'} needs --image.")

    from ddpm_trainer.commands.sample import write_samples
    from ddpm_trainer.core.distributed import leaving_together

    with leaving_together():
        write_samples(flags, out)
