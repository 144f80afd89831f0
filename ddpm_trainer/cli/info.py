"""Tell what a run is, how far it has come and how to continue it. Several runs are compared in a table."""

import json
from collections.abc import Sequence
from pathlib import Path

from ddpm_trainer.cli.flags import parse_checked
from ddpm_trainer.cli.help import Command, Positional
from ddpm_trainer.commands.info import as_json, compare, describe
from ddpm_trainer.config.commands import InfoOptions, OverwriteOptions
from ddpm_trainer.core.console import say, warn
from ddpm_trainer.core.outputs import refuse_to_replace
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.report.history import write_animation
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.summary import summarise

COMMAND = Command(
    "info",
    __doc__,
    sections=(InfoOptions, OverwriteOptions),
    positional=Positional("run", "a run folder, a checkpoint or an export", is_repeated=True),
    examples=("results/photos", "results/*", "results/photos --gif training.gif"),
    everyday={"json_": "Print JSON.", "gif": "Write an animation of the run's grids of samples."},
)


def run(arguments: Sequence[str]) -> None:
    flags = parse_checked(COMMAND, arguments)
    options, overwrite = flags.section(InfoOptions), flags.section(OverwriteOptions).overwrite
    is_one = len(options.run) == 1
    if options.gif and not (is_one and options.gif.lower().endswith(".gif")):
        raise TrainerError("--gif takes one run folder, and a file name that ends in .gif.")
    if options.gif:
        refuse_to_replace([Path(options.gif)], overwrite=overwrite)
    summaries, faults = [], []
    for path in options.run:
        try:
            summaries.append(summarise(Path(path)))
        except TrainerError as error:  # results/* may well take in a folder that is no run
            faults.append(error)
    if not summaries:
        raise faults[0]
    for warning in (*faults, *(warning for summary in summaries for warning in summary.warnings)):
        warn(str(warning))

    if options.gif:
        write_animation(RunFolder(summaries[0].path), Path(options.gif), overwrite=overwrite)
    if options.json_:
        say(json.dumps(as_json(summaries[0]) if is_one else list(map(as_json, summaries)), indent=2))
    else:
        say(describe(summaries[0]) if is_one else compare(summaries))
