"""`ddpm-trainer info`: a run in a few lines, in JSON, or in a table beside others."""

import json
import shlex
from pathlib import Path
from typing import Any

from ddpm_trainer.config.commands import InfoOptions, OverwriteOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.console import duration, say, warn
from ddpm_trainer.core.outputs import refuse_to_replace
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.report.comparison import SCORES, Entry, comparison_as_text, write_comparison
from ddpm_trainer.report.history import read_grids, write_animation
from ddpm_trainer.report.tables import cell, in_columns
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.standing import RANKED_MEASURES, is_copying, last_share
from ddpm_trainer.storage.summary import Summary, summarise

_DATA_KEYS = ("image_size", "channels", "classes", "condition", "condition_data")
_MODEL_KEYS = ("objective", "widths", "vae", "base", "lora_rank", "sampler", "sample_steps")


def tell(flags: Layer) -> None:
    """Print what is known of each run, and write any animation or page."""
    options, overwrite = flags.section(InfoOptions), flags.section(OverwriteOptions).overwrite
    is_one = len(options.run) == 1
    if options.gif and not (is_one and options.gif.lower().endswith(".gif")):
        raise TrainerError("--gif takes one run folder, and a file name that ends in .gif.")
    if options.html and not options.html.lower().endswith((".html", ".htm")):
        raise TrainerError("--html takes a file name that ends in .html.")
    outputs = [Path(name) for name in (options.gif, options.html) if name]
    refuse_to_replace(outputs, overwrite=overwrite)
    summaries = _summaries_of(options.run)

    if options.gif:
        write_animation(RunFolder(summaries[0].path), Path(options.gif), overwrite=overwrite)
    if options.html:
        write_comparison(list(map(_entry, summaries)), Path(options.html), overwrite=overwrite)
    if options.json_:
        say(json.dumps(as_json(summaries[0]) if is_one else list(map(as_json, summaries)), indent=2))
    else:
        say(describe(summaries[0]) if is_one else comparison_as_text(summaries))
        for path in outputs:
            say(f"Wrote {path}")


def _summaries_of(paths: list[str]) -> list[Summary]:
    summaries, faults = [], []
    for path in dict.fromkeys(paths):
        try:
            summaries.append(summarise(Path(path)))
        except TrainerError as error:  # results/* may well take in a folder that is no run
            faults.append(error)
    if not summaries:
        raise faults[0]
    for warning in (*faults, *(warning for summary in summaries for warning in summary.warnings)):
        warn(str(warning))
    return summaries


def as_json(summary: Summary) -> dict[str, Any]:
    """Return all that is known. Every key is always there, and is null where the source does not say."""
    settings, saved, best = summary.settings, summary.saved, summary.best
    return {
        "path": str(summary.path),
        "state": summary.state,
        "data": {"location": settings.get("data"), "images": summary.images}
        | {key: settings.get(key) for key in _DATA_KEYS},
        "model": {"network": _network(summary), "parameters": summary.parameters}
        | {key: settings.get(key) for key in _MODEL_KEYS},
        "step": summary.step,
        "total_steps": summary.total_steps,
        "seconds": summary.seconds,
        "seconds_left": summary.seconds_left,
        "checkpoint": {"path": str(saved.path), "step": saved.step} if saved else None,
        "loss": summary.loss,
        "held_out_loss": summary.held_out.get("val/loss"),
        "best": best._asdict() | {"checkpoint": best.checkpoint and str(best.checkpoint)} if best else None,
        "copies": {str(milestone): share for milestone, share in summary.copies.items()} or None,
        "before_copying": summary.before_copying and str(summary.before_copying),
        "scores": summary.scores or None,
        "command": _command(summary),
        "settings": {key.rstrip("_"): value for key, value in settings.items()},
    }


def describe(summary: Summary) -> str:
    """Return a line for each thing that is known of one run."""
    report = RunFolder(summary.path).report
    by_script = summary.needs_own_code and summary.state not in ("running", "export")
    began_by = "command or the program" if "own_network" in summary.settings else "program"
    lines = {
        "Run": f"{summary.path} ({summary.state})",
        "Data": _data(summary),
        "Model": _model(summary),
        "Progress": _progress(summary),
        "Checkpoint": summary.saved and f"{summary.saved.path}, at step {summary.saved.step:,}",
        "Loss": _losses(summary),
        "Best": _best(summary),
        "Copies": _copies(summary),
        "Scores": _scores(summary),
        "Report": report.exists() and str(report),
        "Continue": f"run the {began_by} that began it again" if by_script else _command(summary),
    }
    return in_columns([title, text] for title, text in lines.items() if isinstance(text, str) and text)


def _entry(summary: Summary) -> Entry:
    """Return a run with its last grid. That of an image-to-image model holds real images, and is left out."""
    has_inputs = "condition_channels" in summary.settings
    grids = [] if has_inputs or not summary.path.is_dir() else read_grids(RunFolder(summary.path), most=2)
    return Entry(summary, grids[-1].picture if grids else None)


def _command(summary: Summary) -> str | None:
    """Return the command that continues a run. A finished one is given twice its length."""
    if summary.needs_own_code or summary.state in ("running", "export"):
        return None
    words = ["ddpm-trainer", "train", "--resume" if summary.state == "checkpoint" else "--out", str(summary.path)]
    if summary.saved and summary.saved.step == summary.total_steps:
        words += ["--steps", str(2 * summary.saved.step)]
    return shlex.join(words)


def _network(summary: Summary) -> str | None:
    settings = summary.settings
    return (
        "diffusers" if ModelSpec(Layer(settings)).is_pipeline else settings.get("own_network", settings.get("network"))
    )


def _data(summary: Summary) -> str:
    settings = summary.settings
    if "image_size" not in settings:
        return "your program's own"
    count = "images" if summary.images is None else f"{summary.images:,} images"
    height, width = settings["image_size"]
    text = f"{count} of {width}x{height}x{settings.get('channels')}"
    if classes := settings.get("classes"):
        text += f" in {len(classes)} classes"
    if summary.state != "export":
        text += f", from {settings.get('data', 'the bundled Fashion-MNIST sample')}"
    inputs = settings.get("condition") or settings.get("condition_data")
    return f"{text}; inputs: {inputs}" if inputs else text


def _model(summary: Summary) -> str:
    settings = summary.settings
    phrases = [f"{_network(summary) or 'your own module'} {','.join(map(str, settings.get('widths', ())))}".strip()]
    if summary.parameters:
        phrases.append(f"{summary.parameters:,} trained parameters")
    templates = {
        "base": "from {base}",
        "lora_rank": "LoRA of rank {lora_rank}",
        "vae": "in the latents of {vae}",
        "mixture_clusters": "a mixture of {mixture_clusters} clusters",
        "objective": "objective {objective}",
        "feature_loss": "a feature loss",
        "critic_loss": "a critic",
        "repa_loss": "REPA",
        "sample_steps": "sampled by {sampler} in {sample_steps} step(s)",
    }
    return ", ".join([*phrases, *(text.format_map(settings) for key, text in templates.items() if settings.get(key))])


def _progress(summary: Summary) -> str | None:
    if summary.step is None:
        return None
    text = f"step {summary.step:,}" + (f" of {summary.total_steps:,}" if summary.total_steps else "")
    if summary.seconds:
        text += f", {duration(summary.seconds)} of training saved"
    return f"{text}, about {duration(summary.seconds_left)} left" if summary.seconds_left else text


def _losses(summary: Summary) -> str:
    phrases = [] if summary.loss is None else [f"{summary.loss:.4g} over the last steps"]
    for key, title in RANKED_MEASURES.items():
        if summary.held_out.get(key) is not None:
            phrases.append(f"{title} {summary.held_out[key]:.4g} at step {summary.held_out['step']:,}")
    return "; ".join(phrases)


def _best(summary: Summary) -> str | None:
    if best := summary.best:
        place = best.checkpoint or f"milestone {best.milestone}, which is no longer kept"
        return f"{place}, with a {RANKED_MEASURES[best.measure]} of {best.value:.4g}"
    is_run = summary.saved and summary.state != "checkpoint"
    return "unknown, as no milestone has been judged on held-out images" if is_run else None


def _copies(summary: Summary) -> str | None:
    shares = summary.copies
    if not shares:
        return "not checked in training" if summary.saved and summary.settings.get("kind") != "module" else None
    text = f"{last_share(shares):.0%} of the samples at milestone {max(shares)}"
    if not is_copying(shares):
        return text
    earlier = summary.before_copying
    return f"{text}; " + (f"{earlier} is the last that does not copy" if earlier else "no earlier one is free of them")


def _scores(summary: Summary) -> str | None:
    if scores := summary.scores:
        figures = ", ".join(f"{key} {cell(scores[key])}" for key in SCORES if scores.get(key) is not None)
        return f"{figures} (step {scores.get('step')}, {scores.get('samples')} by {scores.get('features')})"
    name = summary.settings.get("own_network")
    command = ["ddpm-trainer", "evaluate", str(summary.path), *(["--network", f"FILE.py:{name}"] if name else [])]
    return f"none yet: {shlex.join(command)}" if summary.saved and (name or not summary.needs_own_code) else None
