"""`ddpm-trainer evaluate`: the scores of a model or of a set of images, and a check for copies."""

import glob
import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ddpm_trainer.config.commands import EvaluateOptions
from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.evaluation import FEWEST_TO_TRUST, FeatureOptions
from ddpm_trainer.config.inputs import InputOptions
from ddpm_trainer.config.launch import DeviceOptions, LaunchOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.config.section import flag
from ddpm_trainer.config.weights import GuideOptions, WeightOptions
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import atomic_write, make_folder
from ddpm_trainer.core.images import save_png
from ddpm_trainer.core.locations import is_hub_model
from ddpm_trainer.core.process import set_up_for_sampling
from ddpm_trainer.data.cache import default_cache_dir
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.copies import check_copies
from ddpm_trainer.evaluation.features import Extractor
from ddpm_trainer.evaluation.fidelity import compare_with_truth
from ddpm_trainer.evaluation.scoring import Scorer, Scores, choose_reference, plan_scored_samples, some_rows
from ddpm_trainer.evaluation.search import Trials, best
from ddpm_trainer.pretrained.placement import ready_to_sample
from ddpm_trainer.report.page import write_report
from ddpm_trainer.storage.checkpoints import Checkpoint, settings_of
from ddpm_trainer.storage.data_folders import warning_of_output_in_data
from ddpm_trainer.storage.exports import EXPORT_NAME
from ddpm_trainer.storage.run_folder import RunFolder
from ddpm_trainer.weights.load import PIPELINE_INDEX, LoadedModel
from ddpm_trainer.weights.posthoc_ema import open_chosen

Result = dict[str, Any]
"""The content of scores.json, or a part of it."""


@dataclass(frozen=True)
class _Scored:
    """Samples that have been scored."""

    samples: np.ndarray
    scores: Scores
    description: Result
    """What was compared with what."""
    originals: Examples
    """What the samples might be copies of."""
    run: tuple[RunFolder, Checkpoint] | None = None
    """The run folder and the checkpoint that they came from, if there is a report to update."""


def evaluate(flags: Layer) -> Result | None:
    """Write scores.json and copies.png. Return the scores on the main process; the others only help to sample."""
    options = flags.section(EvaluateOptions)
    distributed = Distributed(LaunchOptions().timeout, device_type=flags.section(DeviceOptions).device)
    with set_up_for_sampling(distributed.device, options.threads):
        evaluation = _Evaluation(flags, distributed)
        scored = evaluation.of_model() if _is_model(options.run) else evaluation.of_images()
        return _write(scored, options, distributed) if distributed.is_main else None


def _is_model(source: str) -> bool:
    path = Path(source)
    marks = ("metrics.jsonl", PIPELINE_INDEX, EXPORT_NAME, "model-*.pt")
    return path.suffix in (".pt", ".safetensors") or is_hub_model(source) or any(any(path.glob(mark)) for mark in marks)


def _write(scored: _Scored, options: EvaluateOptions, distributed: Distributed) -> Result:
    originals = scored.originals
    copies = check_copies(scored.samples, originals.store.pixels, originals.rows[originals.distinct])
    result: Result = {**scored.scores, "copies": copies.share, "samples": len(scored.samples), **scored.description}
    result["device"] = distributed.device.type
    if min(result["samples"], result["reference_images"]) < FEWEST_TO_TRUST:
        distributed.warn(f"With under {FEWEST_TO_TRUST} images on a side, these scores are mostly chance.")
    if copies.share is None:
        distributed.warn("The real images are all the same one, so copies cannot be counted. Look at copies.png.")

    out = _folder_for_results(options, scored.run[0] if scored.run else None)
    try:
        make_folder(out)
        save_png(copies.sheet, out / "copies.png")
        with atomic_write(out / "scores.json") as file:
            file.write(json.dumps(result, indent=2).encode() + b"\n")
        if scored.run and not options.out:
            folder, checkpoint = scored.run
            write_report(folder, settings_of(checkpoint).as_table(), checkpoint["step"])
    except TrainerError as error:
        if options.out:
            raise
        # Nobody asked for these files, and a run that is someone else's can still be scored.
        distributed.warn(f"The scores are only printed; give --out to keep them. {error}")
        return result
    return result | {"written to": out}


def _folder_for_results(options: EvaluateOptions, run: RunFolder | None) -> Path:
    return Path(options.out or (run.scores.parent if run else "results/evaluation"))


class _Evaluation:
    """Finds the samples and the real images that the flags ask for, and scores them."""

    def __init__(self, flags: Layer, distributed: Distributed) -> None:
        self._options = flags.section(EvaluateOptions)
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
        reading = ReadingOptions(cache_dir=options.cache_dir, image_size=options.image_size)
        images = self._reader.examples(source, reading)
        self._refuse_flags_for_a_model()
        if options.reference is None:
            raise TrainerError(f"{options.run} holds images, not a model: give --reference.")

        height, width, channels = images.store.pixels.shape[1:]
        alike = ReadingOptions(cache_dir=options.cache_dir, image_size=(height, width), channels=channels)
        reference = self._reader.examples(options.reference, alike)
        samples = images.store.pixels[some_rows(images, options.count)]
        scorer, description = self._scorer_for(reference)
        description |= {"source": options.run, "reference": options.reference, "image_size": f"{height}x{width}"}
        return _Scored(samples, self._distributed.on_main(lambda: scorer.score(samples)), description, reference)

    def of_model(self) -> _Scored:
        """Sample from a model and score that: once, or in a search."""
        options = self._options
        if options.image_size:
            raise TrainerError("--image-size is for a folder of images; a model is scored at its own size.")
        opened = open_chosen(options.run, self._weights)
        folder = RunFolder(Path(opened.location).parent)
        run = (folder, opened.checkpoint) if opened.checkpoint and folder.log.exists() else None
        if opened.checkpoint:
            out = _folder_for_results(options, folder if run else None)
            if warning := warning_of_output_in_data(out, settings_of(opened.checkpoint)):
                self._distributed.warn(warning)
        reference, reference_name, originals = self._real_images(opened)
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
            description["step"] = opened.checkpoint["step"]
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
        return _Scored(chosen.samples, scores, description, originals, run)

    def _refuse_flags_for_a_model(self) -> None:
        keys = [*self._sampling.given_keys(), *self._weights.given_keys(), *self._guiding.given_keys()]
        if self._options.search:
            keys.append("search")
        if keys:
            raise TrainerError(f"{self._options.run} holds images, not a model, so {flag(keys[0])} does not apply.")

    def _scorer_for(self, reference: Examples) -> tuple[Scorer, Result]:
        """Return a scorer, and a description of it."""
        options = self._options
        if options.out:
            self._distributed.on_main(lambda: make_folder(Path(str(options.out))))  # to fail before the slow work
        cache = Path(options.cache_dir or default_cache_dir())
        scorer = Scorer(self._extractor, reference, options.reference_count or options.count, cache)
        return scorer, {"features": self._extractor.name, "reference_images": len(scorer.reference_rows)}

    def _real_images(self, opened: LoadedModel) -> tuple[Examples, str, Examples]:
        """Return the reference, its name, and the images that might have been copied."""
        options, spec = self._options, opened.model.spec
        text = spec.conditioning.text
        with_captions = text is not None and text.instance_prompt is None  # as in training
        stored = settings_of(opened.checkpoint) if opened.checkpoint else spec.as_layer()
        reading = stored.section(ReadingOptions).model_copy(update={"cache_dir": options.cache_dir})
        inputs = stored.section(InputOptions) if spec.conditioning.inputs else None
        if options.reference:
            if inputs and not inputs.condition and not reading.condition_column:
                raise TrainerError(
                    "--reference has no inputs for this model. Train with --val-data to score other pairs."
                )
            classes = spec.conditioning.classes if inputs else ()
            reference = self._reader.examples(
                options.reference, reading, classes, with_captions=with_captions, inputs=inputs
            )
            return reference, options.reference, reference
        if opened.checkpoint is None:
            raise TrainerError(f"{options.run} does not say what it was trained on. Give --reference.")
        usage = stored.section(UsageOptions)
        dataset = self._reader.dataset(reading, usage, with_captions=with_captions, inputs=inputs)
        if dataset.spec.fingerprint != usage.fingerprint:
            raise TrainerError(
                f"{reading.data or 'The bundled data'} is no longer what {opened.location} was trained on: images were "
                "added, removed or altered. Name the real images to score against, with --reference."
            )
        return *choose_reference(dataset, options.count), dataset.training
