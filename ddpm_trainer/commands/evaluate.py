"""The work of `ddpm-trainer evaluate`."""

import glob
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.objectives import SamplingSettings
from ddpm_trainer.config.section import Values, flag, select
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.files import atomic_write, make_folder
from ddpm_trainer.core.images import save_png
from ddpm_trainer.core.locations import is_hub_model
from ddpm_trainer.data.cache import default_cache_dir
from ddpm_trainer.data.dataset import open_dataset, usable_store
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.copies import check_copies
from ddpm_trainer.evaluation.features import BATCH, Extractor
from ddpm_trainer.evaluation.metrics import compare
from ddpm_trainer.evaluation.scoring import choose_reference, prompts_for, some_rows
from ddpm_trainer.evaluation.search import Trials, best
from ddpm_trainer.models.sampling import plan_samples
from ddpm_trainer.report.page import write_report
from ddpm_trainer.storage.run_folder import RunFolder
from ddpm_trainer.weights.autoguidance import open_chosen
from ddpm_trainer.weights.load import EXPORT_NAME, Opened
from ddpm_trainer.weights.options import GuideFlags, WeightFlags

if TYPE_CHECKING:
    from ddpm_trainer.cli.evaluate import EvaluateFlags

_FEWEST_TO_TRUST = 100


@dataclass
class _Outcome:
    samples: np.ndarray
    originals: Examples
    """What the samples might be copies of."""
    scores: Values
    description: Values
    run: tuple[RunFolder, Values, int] | None = None
    """Its folder, settings and step, if it has a report."""


class _Scorer:
    def __init__(self, flags: "EvaluateFlags", extractor: Extractor, reference: Examples) -> None:
        rows, folder = (
            some_rows(reference, flags.reference_count or flags.count),
            flags.cache_dir or default_cache_dir(),
        )
        self._extractor = extractor
        self._reference = cache(lambda: extractor.of_stored(reference.store.pixels, rows, Path(folder)))
        self.description = {"features": extractor.name, "reference_images": len(rows)}

    def __call__(self, samples: np.ndarray) -> Values:
        reference: Tensor = self._reference()
        return compare(self._extractor.of(np.array_split(samples, -(-len(samples) // BATCH)), len(samples)), reference)


def evaluate(flags: "EvaluateFlags", features: str, drawing: Values) -> Values | None:
    """The scores, on the main process; the others only help to draw. `drawing` has the flags that need a model."""
    distributed = Distributed(timeout=1800)
    distributed.use_threads(flags.threads)
    extractor = Extractor(features, distributed.device)
    outcome = (_of_model if _is_model(flags.run) else _of_images)(flags, drawing, extractor, distributed)
    if not distributed.is_main:
        return None
    originals = outcome.originals
    copies = check_copies(outcome.samples, originals.store.pixels, originals.rows[originals.distinct], flips=True)
    result = outcome.scores | {"copies": copies.share, "samples": len(outcome.samples)} | outcome.description
    result["device"] = distributed.device.type

    if min(result["samples"], result["reference_images"]) < _FEWEST_TO_TRUST:
        distributed.warn(f"With under {_FEWEST_TO_TRUST} images on a side, these scores are mostly chance.")
    out = Path(flags.out or (outcome.run[0].scores.parent if outcome.run else "results/evaluation"))
    make_folder(out)
    save_png(copies.sheet, out / "copies.png")
    with atomic_write(out / "scores.json") as file:
        file.write(json.dumps(result, indent=2).encode() + b"\n")
    if outcome.run and not flags.out:
        write_report(*outcome.run)
    return result | {"written to": out}


def _is_model(source: str) -> bool:
    path = Path(source)
    marks = ("metrics.jsonl", "model_index.json", EXPORT_NAME, "model-*.pt")
    return path.suffix in (".pt", ".safetensors") or is_hub_model(source) or any(any(path.glob(mark)) for mark in marks)


def _all_of(location: str, reading: ReadingOptions, distributed: Distributed, with_captions: bool = False) -> Examples:
    store = usable_store(location, reading, True, distributed.warn)
    return Examples(store, np.ones(len(store), bool), (), with_captions)


def _of_images(flags: "EvaluateFlags", drawing: Values, extractor: Extractor, distributed: Distributed) -> _Outcome:
    drawn_here = any(Path(flags.run).glob("sample-000000.png"))  # then any grid beside the samples is not one
    source = f"{glob.escape(flags.run)}/sample-*.png" if drawn_here else flags.run
    ours = _all_of(source, ReadingOptions(cache_dir=flags.cache_dir, image_size=flags.image_size), distributed)
    for key in [*drawing, *["search"] * flags.search]:
        raise TrainerError(f"{flags.run} holds images, not a model, so {flag(key)} does not apply.")
    if flags.reference is None:
        raise TrainerError(f"{flags.run} holds images, not a model: give --reference.")
    height, width, channels = ours.store.pixels.shape[1:]
    reading = ReadingOptions(cache_dir=flags.cache_dir, image_size=(height, width), channels=channels)
    reference = _all_of(flags.reference, reading, distributed)
    samples, judge = ours.store.pixels[some_rows(ours, flags.count)], _Scorer(flags, extractor, reference)
    description = {"source": flags.run, "reference": flags.reference, "image_size": f"{height}x{width}"}
    return _Outcome(samples, reference, distributed.on_main(lambda: judge(samples)), judge.description | description)


def _of_model(flags: "EvaluateFlags", drawing: Values, extractor: Extractor, distributed: Distributed) -> _Outcome:
    if flags.image_size:
        raise TrainerError("--image-size is for a folder of images; a model is scored at its own size.")
    weights, guiding = WeightFlags(**select(drawing, WeightFlags)), GuideFlags(**select(drawing, GuideFlags))
    model, place, checkpoint = opened = open_chosen(flags.run, weights)
    reference, name, originals = _real_images(flags, opened, distributed)
    judge = _Scorer(flags, extractor, reference)

    model.to(distributed.device).eval()
    prompts = prompts_for(model, reference, flags.count)
    plan = plan_samples(model, flags.count, flags.seed, select(drawing, SamplingSettings), prompts=prompts)
    trials = Trials(opened, plan, weights, guiding, judge, distributed)
    plain, guided = trials.search() if flags.search else ([trials.as_asked()], [])

    chosen = best(plain)
    description = judge.description | {"reference": name, "source": place, "weights": weights.weights}
    description |= {"step": checkpoint["step"]} if checkpoint else {}
    description |= {key: getattr(plan.sampling, key) for key in ("sampler", "sample_steps", "guidance")}
    description |= chosen.choices | {"seed": flags.seed}
    if flags.search:
        description |= {"best_guided": best(guided).row} if guided else {}
        description |= {"trials": [trial.row for trial in (*plain, *guided)]}
    folder = RunFolder(Path(place).parent)
    run = (folder, checkpoint["settings"], checkpoint["step"]) if checkpoint and folder.log.exists() else None
    return _Outcome(chosen.samples, originals, chosen.scores, description, run)


def _real_images(flags: "EvaluateFlags", opened: Opened, distributed: Distributed) -> tuple[Examples, str, Examples]:
    """The reference with its name, and the images that might have been copied."""
    model, _, checkpoint = opened
    settings = checkpoint["settings"] if checkpoint else model.settings
    reading = ReadingOptions(**select(settings, ReadingOptions), cache_dir=flags.cache_dir)
    if flags.reference:
        reference = _all_of(flags.reference, reading, distributed, model.takes_prompts)
        return reference, flags.reference, reference
    if checkpoint is None:
        raise TrainerError(f"{flags.run} does not say what it was trained on. Give --reference.")
    usage = UsageOptions(**select(settings, UsageOptions))
    dataset = open_dataset(reading, usage, model.takes_prompts, True, distributed.warn)
    return *choose_reference(dataset, flags.count), dataset.stream.examples
