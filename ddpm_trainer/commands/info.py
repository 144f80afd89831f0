"""`ddpm-trainer info`: a run in a few lines, in JSON, or in a table beside others."""

import json
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ddpm_trainer.config.commands import InfoOptions, OverwriteOptions
from ddpm_trainer.config.given import TRAIN_SECTIONS
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.section import fields_of
from ddpm_trainer.core.console import duration, say, warn
from ddpm_trainer.core.outputs import refuse_to_replace
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.report.history import write_animation
from ddpm_trainer.storage.layout import RunFolder
from ddpm_trainer.storage.standing import RANKED_MEASURES, is_copying, last_share
from ddpm_trainer.storage.summary import Summary, summarise

_SCORES = ("psnr", "ssim", "distance", "frechet", "kid", "precision", "recall", "copies")
_DATA_KEYS = ("image_size", "channels", "classes", "condition", "condition_data")
_MODEL_KEYS = ("objective", "widths", "vae", "base", "lora_rank", "sampler", "sample_steps")
_LONGEST_CELL = 40
_HASH_DIGITS_SHOWN = 8


def tell(flags: Layer) -> None:
    """Print what is known of each run, and write any animation."""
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
        "Continue": "run the program that began it again" if by_script else _command(summary),
    }
    return _table([title, text] for title, text in lines.items() if isinstance(text, str) and text)


def compare(summaries: Sequence[Summary]) -> str:
    """Return a table with a column for each run: the settings that differ, and then how each did."""
    keys = dict.fromkeys(key for summary in summaries for key in summary.settings)
    differing = [
        _row(key.rstrip("_"), [summary.settings.get(key) for summary in summaries])
        for key in keys
        if _differs(key, summaries)
    ]

    of_runs = list(map(_outcomes, summaries))
    outcomes = {name: [of_run[name] for of_run in of_runs] for name in of_runs[0]}
    known = [_row(name, values) for name, values in outcomes.items() if values.count(None) < len(values)]
    return _table([["", *(str(summary.path) for summary in summaries)], *differing, [], *known])


def _differs(key: str, summaries: Sequence[Summary]) -> bool:
    """Return whether runs differ in a setting. One that a run does not store has its default there."""
    field = fields_of(TRAIN_SECTIONS).get(key)
    first, *others = (summary.settings.get(key, field and field.default) for summary in summaries)
    return any(other != first for other in others)


def _outcomes(summary: Summary) -> dict[str, object]:
    best, scores = summary.best, summary.scores
    return {
        "state": summary.state,
        "step": summary.step,
        "time": summary.seconds and duration(summary.seconds),
        "parameters": summary.parameters,
        "loss": summary.loss,
        **{title: summary.held_out.get(key) for key, title in RANKED_MEASURES.items()},
        "best": best and (best.checkpoint.name if best.checkpoint else "removed"),
        "copies in training": last_share(summary.copies),
        **{key: scores.get(key) for key in _SCORES},
        "scored": f"step {scores.get('step')}, {scores.get('samples')} by {scores.get('features')}" if scores else None,
    }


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
    text = f"{count} of {'x'.join(map(str, [*settings['image_size'], settings.get('channels')]))}"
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
        "sample_steps": "sampled by {sampler} in {sample_steps} steps",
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
        figures = ", ".join(f"{key} {_cell(scores[key])}" for key in _SCORES if scores.get(key) is not None)
        return f"{figures} ({_outcomes(summary)['scored']})"
    can_be_scored = summary.saved and not summary.needs_own_code
    return f"none yet: ddpm-trainer evaluate {shlex.quote(str(summary.path))}" if can_be_scored else None


def _row(name: str, values: Sequence[Any]) -> list[str]:
    if name.endswith("fingerprint"):
        values = [value and value[:_HASH_DIGITS_SHOWN] for value in values]
    cells = list(map(_cell, values))
    return [name, *(cell if len(cell) <= _LONGEST_CELL else f"...{cell[3 - _LONGEST_CELL :]}" for cell in cells)]


def _cell(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_cell, value)) or "-"
    if isinstance(value, float):
        return f"{value:.4g}"
    return "-" if value is None else str(value)


def _table(rows: Iterable[Sequence[str]]) -> str:
    """Return rows in columns. A line break or a terminal's control code in a cell is spelt out."""
    cells = [["".join(c if c.isprintable() else ascii(c)[1:-1] for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*filter(None, cells), strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
