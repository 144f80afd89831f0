"""The work of `ddpm-trainer evaluate`."""

import glob
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ddpm_trainer.data.cache import default_cache_dir
from ddpm_trainer.data.dataset import open_dataset, usable_store
from ddpm_trainer.data.settings import ReadingSettings, UsageSettings
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.drawing import plan_drawing
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.evaluation.copies import check_copies
from ddpm_trainer.evaluation.features import BATCH, Extractor
from ddpm_trainer.evaluation.metrics import compare
from ddpm_trainer.evaluation.scoring import choose_reference, draw_bytes, prompts_for, some_rows
from ddpm_trainer.files import atomic_write, make_folder
from ddpm_trainer.loading import EXPORT_NAME, is_hub_name, open_model
from ddpm_trainer.pictures import save_png
from ddpm_trainer.report.page import write_report
from ddpm_trainer.run_folder import RunFolder, open_checkpoint
from ddpm_trainer.settings import Values, select
from ddpm_trainer.training.cluster import Cluster

if TYPE_CHECKING:
    from ddpm_trainer.cli.evaluate import EvaluateFlags

_FEWEST_TO_TRUST = 100


@dataclass
class _Sides:
    samples: np.ndarray
    reference: Examples
    originals: Examples
    """What the samples might be copies of."""
    description: Values
    run: tuple[RunFolder, Values, int] | None = None
    """Its folder, settings and step, if it has a report."""


def evaluate(flags: "EvaluateFlags", features: str, sampling: Values) -> Values | None:
    """The scores, on the main process. The others only help to draw."""
    cluster = Cluster(timeout=1800)
    cluster.use_threads(flags.threads)
    extractor = Extractor(features, cluster.device)
    sides = _of_model(flags, sampling, cluster) if _is_model(flags.run) else _of_images(flags, sampling, cluster)
    if not cluster.is_main:
        return None
    count, rows = len(sides.samples), some_rows(sides.reference, flags.reference_count or flags.count)
    reference = extractor.of_stored(sides.reference.store.pixels, rows, Path(flags.cache_dir or default_cache_dir()))
    samples = extractor.of(np.array_split(sides.samples, -(-count // BATCH)), count)

    store = sides.originals.store
    distinct = sides.originals.rows[np.unique(store.digests[sides.originals.rows], return_index=True)[1]]
    copies = check_copies(sides.samples, store.pixels, distinct, flips=True)
    scores = compare(samples, reference) | {"copies": copies.share}
    result = scores | {"features": extractor.name, "samples": count, "reference_images": len(rows)} | sides.description

    if min(count, len(rows)) < _FEWEST_TO_TRUST:
        cluster.warn(f"With under {_FEWEST_TO_TRUST} images on a side, these scores are mostly chance.")
    out = Path(flags.out) if flags.out else sides.run[0].scores.parent if sides.run else Path("results/evaluation")
    make_folder(out)
    save_png(copies.sheet, out / "copies.png")
    with atomic_write(out / "scores.json") as file:
        file.write(json.dumps(result, indent=2).encode() + b"\n")
    if sides.run and not flags.out:
        write_report(*sides.run)
    return result | {"written to": out}


def _is_model(source: str) -> bool:
    path = Path(source)
    marks = ("metrics.jsonl", "model_index.json", EXPORT_NAME, "model-*.pt")
    return path.suffix in (".pt", ".safetensors") or is_hub_name(source) or any(any(path.glob(mark)) for mark in marks)


def _all_of(location: str, reading: ReadingSettings, cluster: Cluster, with_captions: bool = False) -> Examples:
    store = usable_store(location, reading, True, cluster.warn)
    return Examples(store, np.ones(len(store), bool), (), with_captions)


def _of_images(flags: "EvaluateFlags", sampling: Values, cluster: Cluster) -> _Sides:
    drawn_here = any(Path(flags.run).glob("sample-000000.png"))  # then any grid beside the samples is not one
    source = f"{glob.escape(flags.run)}/sample-*.png" if drawn_here else flags.run
    ours = _all_of(source, ReadingSettings(cache_dir=flags.cache_dir, image_size=flags.image_size), cluster)
    if flags.reference is None or sampling:
        raise TrainerError(f"{flags.run} holds images, not a model: give --reference, and no sampling flags.")
    height, width, channels = ours.store.pixels.shape[1:]
    reading = ReadingSettings(cache_dir=flags.cache_dir, image_size=(height, width), channels=channels)
    reference = _all_of(flags.reference, reading, cluster)
    description = {"source": flags.run, "reference": flags.reference, "image_size": f"{height}x{width}"}
    return _Sides(ours.store.pixels[some_rows(ours, flags.count)], reference, reference, description)


def _of_model(flags: "EvaluateFlags", sampling: Values, cluster: Cluster) -> _Sides:
    if flags.image_size:
        raise TrainerError("--image-size is for a folder of images; a model is scored at its own size.")
    model, place = open_model(flags.run, flags.weights == "ema")
    checkpoint = open_checkpoint(Path(place))[1] if place.endswith(".pt") else None
    settings = checkpoint["settings"] if checkpoint else model.settings
    reading = ReadingSettings(**select(settings, ReadingSettings), cache_dir=flags.cache_dir)
    if flags.reference:
        originals = reference = _all_of(flags.reference, reading, cluster, model.takes_prompts)
        name = flags.reference
    elif checkpoint:
        usage = UsageSettings(**select(settings, UsageSettings))
        dataset = open_dataset(reading, usage, model.takes_prompts, True, cluster.warn)
        (reference, name), originals = choose_reference(dataset, flags.count), dataset.stream.examples
    else:
        raise TrainerError(f"{flags.run} does not say what it was trained on. Give --reference.")
    some_rows(reference, flags.count)

    model.to(cluster.device).eval()
    drawing = plan_drawing(model, flags.count, flags.seed, sampling, prompts=prompts_for(model, reference, flags.count))
    samples = np.concatenate(cluster.share_out("drawing", drawing.groups(), partial(draw_bytes, model, drawing)))
    how = {key: getattr(drawing.sampling, key) for key in ("sampler", "sample_steps", "guidance")}
    description = {"reference": name, "source": place, "weights": flags.weights, "seed": flags.seed, **how}
    folder = RunFolder(Path(place).parent)
    run = (folder, settings, checkpoint["step"]) if checkpoint and folder.log.exists() else None
    return _Sides(
        samples, reference, originals, description | ({"step": checkpoint["step"]} if checkpoint else {}), run
    )
