"""`ddpm-trainer evaluate`: the scores of a model or of a set of images, and a check for copies."""

import glob
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ddpm_trainer.config.commands import GuideOptions, OverwriteOptions, TrainingDataOptions, WeightOptions
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.config.launch import DeviceOptions, LaunchOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.scores import FEWEST_TO_TRUST, EvaluateOptions, FeatureOptions
from ddpm_trainer.config.section import flag
from ddpm_trainer.core.console import say
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import make_folder, remove
from ddpm_trainer.core.locations import is_hub_model
from ddpm_trainer.core.outputs import refuse_to_replace, write_output
from ddpm_trainer.core.process import set_up_for_sampling
from ddpm_trainer.data.cache import default_cache_dir
from ddpm_trainer.data.dataset import DataReader, Dataset
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.copies import Originals
from ddpm_trainer.evaluation.copy_report import CopyReport
from ddpm_trainer.evaluation.features import Extractor
from ddpm_trainer.evaluation.fidelity import compare_with_truth
from ddpm_trainer.evaluation.lineage import NoTrainingData, bases_of, has_captions, reading_of, training_data_of
from ddpm_trainer.evaluation.scoring import Scorer, Scores, choose_reference, plan_scored_samples, some_rows
from ddpm_trainer.evaluation.search import Trials, best
from ddpm_trainer.pretrained.pipelines import PIPELINE_INDEX, ready_to_sample
from ddpm_trainer.report.page import write_report
from ddpm_trainer.storage.checkpoints import settings_of
from ddpm_trainer.storage.exports import EXPORT_NAME
from ddpm_trainer.storage.layout import RunFolder, warning_of_output_in_data
from ddpm_trainer.storage.standing import weights_id
from ddpm_trainer.storage.summary import summarise
from ddpm_trainer.weights.load import LoadedModel
from ddpm_trainer.weights.posthoc_ema import open_chosen

_SCORES, _TABLE, _SHEET = _FILES = "scores.json", "copies.csv", "copies.png"
_DEFAULT_FOLDER = Path("results/evaluation")

Result = dict[str, Any]
"""The content of scores.json, or a part of it."""


@dataclass(frozen=True)
class _Scored:
    """Samples that have been scored."""

    samples: np.ndarray
    scores: Scores
    description: Result
    """What was compared with what."""
    names: list[str]
    """What to call each sample."""
    originals: Examples | None
    """What the samples might be copies of, if that is known."""
    held_out: Examples | None = None
    run: RunFolder | None = None
    """The run folder that they came from."""


def evaluate(flags: Layer) -> None:
    """Write the scores and the search for copies, and print them on the main process. The others help to sample."""
    options, overwrite = flags.section(EvaluateOptions), flags.section(OverwriteOptions).overwrite
    distributed = Distributed(LaunchOptions().timeout, device_type=flags.section(DeviceOptions).device)
    if out := options.out:
        distributed.on_main(lambda: refuse_to_replace([Path(out, name) for name in _FILES], overwrite=overwrite))
    with set_up_for_sampling(distributed.device, options.threads):
        evaluation = _Evaluation(flags, distributed)
        scored = evaluation.of_model() if _is_model(options.run) else evaluation.of_images()
        if distributed.is_main:
            _print(_conclude(scored, options, distributed, overwrite=overwrite))


def _is_model(source: str) -> bool:
    path = Path(source)
    marks = ("metrics.jsonl", PIPELINE_INDEX, EXPORT_NAME, "model-*.pt")
    return path.suffix in (".pt", ".safetensors") or is_hub_model(source) or any(any(path.glob(mark)) for mark in marks)


def _conclude(scored: _Scored, options: EvaluateOptions, distributed: Distributed, *, overwrite: bool) -> Result:
    """Look for copies, and write and return all the results."""
    originals = scored.originals
    copies = CopyReport(Originals(originals), scored.samples, scored.names, scored.held_out) if originals else None
    result: Result = {**scored.scores, **(copies.figures if copies else {"copies": None})}
    result |= {"samples": len(scored.samples), **scored.description, "device": distributed.device.type}
    if min(result["samples"], result["reference_images"]) < FEWEST_TO_TRUST:
        distributed.warn(f"With under {FEWEST_TO_TRUST} images on a side, these scores are mostly chance.")
    if copies and result["copies"] is None:
        distributed.warn(f"The real images are all one picture, so copies cannot be counted. Look at {_SHEET}.")

    out = _folder_for_results(options, scored.run, overwrite=overwrite)
    run = None if options.out else scored.run
    try:
        _write(result, copies, out, overwrite=overwrite or run is not None)  # a run's own files are ours
        if run and (newest := summarise(run.path).saved):
            write_report(run, newest.settings, newest.step, newest.run["held_out_since"])
    except TrainerError as error:
        if options.out:
            raise
        # Nobody asked for these files, and a run that is someone else's can still be scored.
        distributed.warn(f"The scores are only printed; give --out to keep them. {error}")
        return result
    return result | {"written to": out}


def _write(result: Result, copies: CopyReport | None, out: Path, *, overwrite: bool) -> None:
    if copies:
        write_output(out / _TABLE, copies.save_table, overwrite=overwrite)
        write_output(out / _SHEET, copies.save_sheet, overwrite=overwrite)
    elif overwrite:  # they would pass for those of these scores
        remove(out / _TABLE)
        remove(out / _SHEET)
    text = json.dumps(result, indent=2).encode() + b"\n"
    write_output(out / _SCORES, lambda file: file.write(text), overwrite=overwrite)


def _folder_for_results(options: EvaluateOptions, run: RunFolder | None, *, overwrite: bool = False) -> Path:
    """Return --out, or the run's own folder for them, or else one that holds no earlier results."""
    if options.out:
        return Path(options.out)
    if run:
        return run.scores.parent
    folders = itertools.chain([_DEFAULT_FOLDER], (Path(f"{_DEFAULT_FOLDER}-{number}") for number in itertools.count(2)))
    return next(folder for folder in folders if overwrite or not any((folder / name).exists() for name in _FILES))


class _Evaluation:
    """Finds the samples and the real images that the flags ask for, and scores them."""

    def __init__(self, flags: Layer, distributed: Distributed) -> None:
        self._options = flags.section(EvaluateOptions)
        self._data = flags.section(TrainingDataOptions)
        self._sampling = flags.section(SamplingOptions)
        self._weights = flags.section(WeightOptions)
        self._guiding = flags.section(GuideOptions)
        self._precision = flags.section(DeviceOptions).precision(str(distributed.accelerator.mixed_precision))
        self._distributed = distributed
        self._reader = DataReader(distributed.warn)
        self._extractor = Extractor(flags.section(FeatureOptions).features, distributed.device)

    def of_images(self) -> _Scored:
        """Score one set of images against another."""
        options = self._options
        from_sample = (Path(options.run) / "sample-000000.png").exists()  # then a grid beside them is not a sample
        source = f"{glob.escape(options.run)}/sample-*.png" if from_sample else options.run
        reading = ReadingOptions(cache_dir=self._data.cache_dir).but(image_size=options.image_size)
        images = self._reader.examples(source, reading)
        self._refuse_flags_for_a_model()
        if options.reference is None:
            raise TrainerError(f"{options.run} holds images, not a model: give --reference.")

        height, width, channels = images.store.pixels.shape[1:]
        alike = ReadingOptions(cache_dir=self._data.cache_dir, image_size=(height, width), channels=channels)
        reference = self._reader.examples(options.reference, alike, with_twins=True)
        rows, names = some_rows(images, options.count), images.store.names()
        samples = images.store.pixels[rows]
        scorer, description = self._scorer_for(reference)
        description |= {"source": options.run, "reference": options.reference, "image_size": f"{height}x{width}"}
        scores = self._distributed.on_main(lambda: scorer.score(samples))
        return _Scored(samples, scores, description, [names[row] for row in rows], reference)

    def of_model(self) -> _Scored:
        """Sample from a model and score that: once, or in a search."""
        options = self._options
        if options.image_size:
            raise TrainerError("--image-size is for a folder of images; a model is scored at its own size.")
        opened = open_chosen(options.run, self._weights)
        folder = RunFolder(Path(opened.location).parent)
        run = folder if opened.checkpoint and folder.log.exists() else None
        if opened.checkpoint:
            out = _folder_for_results(options, run)
            if warning := warning_of_output_in_data(out, settings_of(opened.checkpoint)):
                self._distributed.warn(warning)
        dataset = self._training_data(opened)
        reference, reference_name = self._reference(opened, dataset)
        scorer, description = self._scorer_for(reference)

        model = ready_to_sample(opened.model, self._distributed.device)
        sampling = model.spec.sampling_with(self._sampling)
        request = plan_scored_samples(model, options.count, options.seed, sampling, reference)
        request = replace(request, precision=self._precision)
        trials = Trials(opened, request, self._weights, self._guiding, scorer, self._distributed)
        unguided, guided = trials.search() if options.search else ([trials.as_asked()], [])
        chosen = best(unguided)

        description |= {"reference": reference_name, "source": opened.location, "weights": self._weights.weights}
        if opened.checkpoint:
            description["step"] = step = opened.checkpoint["step"]
            description["weights_id"] = weights_id(step, opened.checkpoint["run"])
        description |= {"sampler": sampling.sampler, "sample_steps": sampling.sample_steps}
        description |= {"guidance": sampling.guidance, **chosen.choices, "seed": options.seed}
        if self._precision != "no":
            description["mixed_precision"] = self._precision
        if guided:
            description["best_guided"] = best(guided).row
        if options.search:
            description["trials"] = [trial.row for trial in (*unguided, *guided)]
        scores = chosen.scores
        if model.spec.conditioning.inputs:
            compare = partial(compare_with_truth, chosen.samples, reference, self._extractor)
            scores = {**self._distributed.on_main(compare), **scores}
        if dataset and model.spec.conditioning.inputs and reference is dataset.training:
            self._distributed.warn(
                "These outputs are of training inputs, and should be like their images. No copies are counted."
            )
            dataset = None
        names = [str(index) for index in range(len(chosen.samples))]
        originals, held_out = (dataset.training, dataset.held_out) if dataset else (None, None)
        of_bases = partial(self._copies_of_bases, model.spec, chosen.samples)
        scores = {**scores, **(self._distributed.on_main(of_bases) if dataset else {})}
        return _Scored(chosen.samples, scores, description, names, originals, held_out, run)

    def _copies_of_bases(self, spec: ModelSpec, samples: np.ndarray) -> Scores:
        """Return the share of a fine-tune's samples that copy an image of an earlier run, if there are such images."""
        bases = bases_of(spec, self._data.cache_dir)
        if not bases.is_whole:
            self._distributed.warn(f"{bases.caveat} {bases.lost or ''}".strip())
        found = [Originals(dataset.training).are_copies(samples) for dataset in bases.datasets]
        return {"base_copies": float(np.any(found, axis=0).mean())} if found else {}

    def _refuse_flags_for_a_model(self) -> None:
        keys = [*self._sampling.given_keys(), *self._weights.given_keys(), *self._guiding.given_keys()]
        keys += [key for key, is_given in (("search", self._options.search), ("data", self._data.data)) if is_given]
        if keys:
            raise TrainerError(f"{self._options.run} holds images, not a model, so {flag(keys[0])} does not apply.")

    def _scorer_for(self, reference: Examples) -> tuple[Scorer, Result]:
        """Return a scorer, and a description of it."""
        options = self._options
        if options.out:
            self._distributed.on_main(lambda: make_folder(Path(str(options.out))))  # to fail before the slow work
        cache = Path(self._data.cache_dir or default_cache_dir())
        scorer = Scorer(self._extractor, reference, options.reference_count or options.count, cache)
        return scorer, {"features": self._extractor.name, "reference_images": len(scorer.reference_rows)}

    def _training_data(self, opened: LoadedModel) -> Dataset | None:
        """Return what the model was trained on. With a --reference, scores can do without it."""
        try:
            return training_data_of(opened, self._data, self._distributed.warn, keep_cache=True)
        except NoTrainingData as error:
            if self._data.data:
                raise
            if not self._options.reference:
                raise TrainerError(f"{error} To score against other real images, give --reference.") from error
            self._distributed.warn(f"The samples are not checked for copies. {error}")
            return None

    def _reference(self, opened: LoadedModel, dataset: Dataset | None) -> tuple[Examples, str]:
        """Return the real images to score against, and their name."""
        location, spec = self._options.reference, opened.model.spec
        if location is None:
            assert dataset is not None
            return choose_reference(dataset, self._options.count)
        stored = settings_of(opened.checkpoint) if opened.checkpoint else spec.settings
        reading = reading_of(stored, self._data)
        inputs = stored.section(InputOptions) if spec.conditioning.inputs else None
        if inputs and not inputs.condition and not reading.condition_column:
            raise TrainerError("--reference has no inputs for this model. Train with --val-data to score other pairs.")
        classes = spec.conditioning.classes if inputs else ()
        return self._reader.examples(
            location, reading, classes, with_captions=has_captions(spec), inputs=inputs
        ), location


def _print(result: Result) -> None:
    for name, value in result.items():
        if name not in ("trials", "best_guided"):
            say(f"{name:18}{_as_text(value)}")
    if trials := result.get("trials"):
        _print_trials(trials)


def _print_trials(trials: Sequence[Mapping[str, Any]]) -> None:
    say("\nThose scores are of the best trial without autoguidance. A length of - is the checkpoint's own weights.")
    _print_row(trials[0].keys())
    for trial in trials:
        _print_row(trial.values())
    winner = min(trials, key=lambda trial: trial["frechet"])
    flags = [f"{flag(key)} {winner[key]:g}" for key in ("ema_length", "autoguidance") if winner[key] not in (None, 1)]
    say(f"The lowest distance is with {' '.join(flags) or 'neither flag'}.")


def _print_row(cells: Iterable[object]) -> None:
    say("".join(f"{_as_text(cell):14}" for cell in cells).rstrip())


def _as_text(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.5g}" if isinstance(value, float) else str(value)
