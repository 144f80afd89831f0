"""`ddpm-trainer evaluate`: the scores of models or of sets of images, and a check for copies."""

import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL import Image

from ddpm_trainer.commands.evaluate_sources import Result, Scored, Sources, is_model, obstacle_to_usefulness
from ddpm_trainer.config.commands import GuideOptions, OverwriteOptions, TrainingDataOptions, WeightOptions
from ddpm_trainer.config.launch import DeviceOptions, LaunchOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.scores import FEWEST_TO_TRUST, EvaluateOptions
from ddpm_trainer.config.section import flag
from ddpm_trainer.core.console import say, warn
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import make_folder, remove
from ddpm_trainer.core.images import from_pixels, to_grid
from ddpm_trainer.core.locations import is_dataset_name, is_hub_model
from ddpm_trainer.core.outputs import refuse_to_replace, write_output
from ddpm_trainer.core.process import set_up_for_sampling
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.copies import Originals
from ddpm_trainer.evaluation.copy_report import CopyReport
from ddpm_trainer.evaluation.pictures import Pictures
from ddpm_trainer.evaluation.usefulness import Labelled, measure_usefulness
from ddpm_trainer.models.own_network import NetworkFile, network_for
from ddpm_trainer.pretrained.pipelines import PIPELINE_INDEX
from ddpm_trainer.report.comparison import Entry, comparison_as_text, write_comparison
from ddpm_trainer.report.page import write_report
from ddpm_trainer.report.scores import scores_as_text
from ddpm_trainer.storage.checkpoints import settings_of
from ddpm_trainer.storage.layout import RunFolder, warning_of_output_in_data
from ddpm_trainer.storage.summary import Summary, summarise
from ddpm_trainer.weights.posthoc_ema import open_chosen

_SCORES, _TABLE, _SHEET = _FILES = "scores.json", "copies.csv", "copies.png"
_PAGE = "comparison.html"
_DEFAULT_FOLDER = Path("results/evaluation")
_SAMPLES_SHOWN = 36
_MOST_FOR_THE_CLASSIFIER = 5000  # real images to train on, and to test on. Their features are the slow part.


def evaluate(flags: Layer) -> None:
    """Score each source, and compare them if there are several. The other processes of a launch help to sample."""
    options = flags.section(EvaluateOptions)
    distributed = Distributed(LaunchOptions().timeout, device_type=flags.section(DeviceOptions).device)
    sources = distributed.on_main(partial(_checked_sources, flags))
    with set_up_for_sampling(distributed.device, options.threads):
        evaluation = _Evaluation(flags, distributed)
        if len(sources) == 1:
            evaluation.of_one(sources[0])
        else:
            evaluation.of_several(sources)


def _checked_sources(flags: Layer) -> list[str]:
    """Return what to score. All that can be seen to be wrong with any source is raised before the first is scored."""
    options, sources = flags.section(EvaluateOptions), list(dict.fromkeys(flags.section(EvaluateOptions).run))
    if missing := [source for source in sources if not _may_exist(source)]:
        raise TrainerError(f"{Path(missing[0]).absolute()} does not exist.")
    if len(sources) > 1:  # results/* takes in what an earlier evaluation wrote
        sources = [source for source in sources if not _holds(Path(source), (_SCORES, _PAGE))] or sources
    models = list(filter(is_model, sources))
    if not models:
        _refuse_flags_for_a_model(flags, sources[0])
    elif options.image_size:
        raise TrainerError("--image-size is for a folder of images; a model is scored at its own size.")
    if options.reference and is_model(options.reference) and (models or options.image_size):
        raise TrainerError(
            f"--reference {options.reference} is a run. That stands for its data only when folders of images are "
            "scored, and at its own size."
        )
    if options.reference is None:
        if not models:
            raise TrainerError(f"{sources[0]} holds images, not a model: give --reference.")
        for other in (source for source in sources if source not in models):  # as results/* may take in
            warn(f"{other} is no model, and is left out. To score images, give --reference.")
        sources = models
    if len(sources) > 1:
        _refuse_what_cannot_be_built(models, flags.section(WeightOptions))
    return sources


def _refuse_what_cannot_be_built(models: list[str], weights: WeightOptions) -> None:
    networks = list(map(NetworkFile.named, weights.network or ()))
    for source in models:
        if settings := _summary_of(source).settings:
            network_for(Layer(settings), networks, source)


def _holds(folder: Path, files: Sequence[str]) -> bool:
    return any((folder / name).exists() for name in files)


def _may_exist(source: str) -> bool:
    is_a_pattern = re.search(r"[*?\[{]", source) is not None
    return Path(source).exists() or is_a_pattern or is_hub_model(source) or is_dataset_name(source)


def _refuse_flags_for_a_model(flags: Layer, source: str) -> None:
    options = flags.section(EvaluateOptions)
    keys = [key for kind in (SamplingOptions, WeightOptions, GuideOptions) for key in flags.section(kind).given_keys()]
    keys += ["search"] * options.search
    if flags.section(TrainingDataOptions).data and not (options.reference and is_model(options.reference)):
        keys.append("data")
    if keys:
        raise TrainerError(f"{source} holds images, not a model, so {flag(keys[0])} does not apply.")


def _summary_of(source: str) -> Summary:
    path = Path(source)
    if not is_model(source):
        return Summary(path, "images", {})
    return summarise(path) if path.exists() and not (path / PIPELINE_INDEX).exists() else Summary(path, "export", {})


class _Evaluation:
    """Scores sources, and decides where their results go."""

    def __init__(self, flags: Layer, distributed: Distributed) -> None:
        self._options = flags.section(EvaluateOptions)
        self._weights = flags.section(WeightOptions)
        self._overwrite = flags.section(OverwriteOptions).overwrite
        self._distributed = distributed
        self._sources = Sources(flags, distributed)

    def of_one(self, source: str) -> None:
        out = self._distributed.on_main(partial(self._prepare_folder, _FILES))
        self._score(source, out, in_its_run=not self._options.out)

    def of_several(self, sources: list[str]) -> None:
        """Score each into its run folder, or else into a numbered folder beside the page that compares them."""
        folders = [f"{number}-{Path(source).absolute().name}" for number, source in enumerate(sources, 1)]
        files = [_PAGE, *(f"{folder}/{name}" for folder in folders for name in _FILES)]
        out, entries = self._distributed.on_main(partial(self._prepare_folder, files)), []
        for source, folder in zip(sources, folders, strict=True):
            self._distributed.say(f"Scoring {source}")
            in_its_run = not self._options.out and Path(source).is_dir()  # two checkpoints may be of one run
            result, grid = self._score(source, out / folder, in_its_run=in_its_run)
            entries.append(Entry(replace(_summary_of(source), scores=result), grid))
            self._distributed.say("")
        if self._distributed.is_main:
            say(comparison_as_text([entry.summary for entry in entries]))
            write_comparison(entries, out / _PAGE, overwrite=self._overwrite)
            say(f"\nTheir samples and curves are side by side in {out / _PAGE}")

    def _prepare_folder(self, files: Sequence[str]) -> Path:
        """Return --out, once it is known to take these files, or else a folder that holds no earlier results."""
        if self._options.out:
            out = Path(self._options.out)
            refuse_to_replace([out / name for name in files], overwrite=self._overwrite)
            make_folder(out)  # to fail before the slow work
            return out
        numbered = (Path(f"{_DEFAULT_FOLDER}-{number}") for number in itertools.count(2))
        folders = itertools.chain([_DEFAULT_FOLDER], numbered)
        return next(folder for folder in folders if self._overwrite or not _holds(folder, (*files, _SCORES, _PAGE)))

    def _score(self, source: str, out: Path, *, in_its_run: bool) -> tuple[Result, Image.Image]:
        """Write and print the results of a source, and return them with a grid of its first samples.

        With `in_its_run`, a run's results go to its own folder and not to `out`.
        """
        run = None
        if is_model(source):
            opened = open_chosen(source, self._weights, is_one_of_several=len(self._options.run) > 1)
            folder = RunFolder(Path(opened.location).parent)
            if in_its_run and opened.checkpoint and folder.log.exists():
                run, out = folder, folder.scores.parent
            if opened.checkpoint and (warning := warning_of_output_in_data(out, settings_of(opened.checkpoint))):
                self._distributed.warn(warning)
            scored = self._sources.of_model(opened)
        else:
            scored = self._sources.of_images(source)

        def conclude() -> tuple[Result, Image.Image]:
            result, copies = _complete(scored, self._options)
            result["device"] = self._distributed.device.type
            say(scores_as_text(result | self._keep(result, copies, out, run)))
            return result, to_grid(from_pixels(scored.samples[:_SAMPLES_SHOWN]))

        return self._distributed.on_main(conclude)

    def _keep(self, result: Result, copies: CopyReport | None, out: Path, run: RunFolder | None) -> Result:
        """Write the results, and return a line that says where."""
        try:
            _write(result, copies, out, overwrite=self._overwrite or run is not None)  # a run's own files are ours
            if run and (newest := summarise(run.path).saved):
                write_report(run, newest.settings, newest.step, newest.run["held_out_since"])
        except TrainerError as error:
            if self._options.out:
                raise
            # Nobody asked for these files, and a run that is someone else's can still be scored.
            warn(f"The scores are only printed; give --out to keep them. {error}")
            return {}
        return {"written to": out}


def _complete(scored: Scored, options: EvaluateOptions) -> tuple[Result, CopyReport | None]:
    """Return all the results: the scores, the search for copies, and for labelled samples those of each class."""
    samples, real = scored.samples, scored.real
    copies = CopyReport(Originals(real.originals), samples, scored.names, real.unseen) if real.originals else None
    result: Result = {**scored.scores, **(copies.figures if copies else {"copies": None})}
    result |= {"samples": len(samples), **scored.description}
    if min(len(samples), result["reference_images"]) < FEWEST_TO_TRUST:
        warn(f"With under {FEWEST_TO_TRUST} images on a side, these scores are mostly chance.")
    if copies and result["copies"] is None:
        warn(f"The real images are all one picture, so copies cannot be counted. Look at {_SHEET}.")

    if set(samples.classes) & set(scored.scorer.reference.classes):
        result["by_class"] = {
            name: scored.scorer.score_class(name, samples, scored.features)
            | {"copies": copies.share_among(samples.labels == name) if copies else None}
            for name in samples.classes
        }
    if samples.classes and options.tests_usefulness:
        if obstacle := obstacle_to_usefulness(real, samples.classes):
            warn(f"Usefulness is not measured: {obstacle}")
        else:
            result["usefulness"] = _usefulness(scored, options.reference_count or _MOST_FOR_THE_CLASSIFIER)
    return result, copies


def _usefulness(scored: Scored, most: int) -> Result:
    split = scored.real.split
    assert split and split.held_out
    training, test = Pictures.first_of(split.training, most), Pictures.first_of(split.held_out, most)
    if len(training) < len(split.training):
        warn(f"The classifier gets {most:,} of {len(split.training):,} real images. --reference-count gives it more.")
    if len(test) < FEWEST_TO_TRUST:
        advice = "Train with a larger --held-out." if split.spec.usage.held_out else "The test set needs more images."
        warn(f"With {len(test)} held-out images, usefulness is mostly chance. {advice}")
    classes = Pictures.first_of(split.training).classes
    real, held_out = (
        Labelled.among(classes, scored.scorer.features_of_real(each), each.labels) for each in (training, test)
    )
    return measure_usefulness(classes, real, Labelled.among(classes, scored.features, scored.samples.labels), held_out)


def _write(result: Result, copies: CopyReport | None, out: Path, *, overwrite: bool) -> None:
    if copies:
        write_output(out / _TABLE, copies.save_table, overwrite=overwrite)
        write_output(out / _SHEET, copies.save_sheet, overwrite=overwrite)
    elif overwrite:  # they would pass for those of these scores
        remove(out / _TABLE)
        remove(out / _SHEET)
    text = json.dumps(result, indent=2).encode() + b"\n"
    write_output(out / _SCORES, lambda file: file.write(text), overwrite=overwrite)
