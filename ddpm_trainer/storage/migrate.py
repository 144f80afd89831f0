"""Bringing what an earlier release stored up to today's format, as it is read. No file is changed.

Checkpoints, a run's config.toml and an export's header all come through here, so that other modules
know only today's keys. This needs no torch, since `info` uses it.

To add a key, add a line to its table, with the first format version that always has it.
"""

from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

from ddpm_trainer.config.section import FlatSettings, without
from ddpm_trainer.config.toml import FORMAT_VERSION, NewerFormat, read_toml

Entries = dict[str, Any]
Change = Callable[[Entries], Entries]
Table = list[tuple[int, Change]]
"""Changes in their order. Each is made to files of a lower format version than its own."""


def _add(key: str, value: object, *, beside: str | None = None) -> Change:
    """Return a change that gives a missing key the value that it had in effect, in files with the key `beside`."""
    return lambda old: {key: deepcopy(value)} | old if beside is None or beside in old else old


def _add_where(switch: str, **values: object) -> Change:
    return lambda old: values | old if old.get(switch) else old


def _rename(key: str, new_key: str, *, beside: str) -> Change:
    return lambda old: without(old, key) | {new_key: old[key]} if key in old and beside in old else old


def _health_from_skips(checkpoint: Entries) -> Entries:
    """Release 1 noted no losses, so its skipped updates are all that is known of a run's health."""
    streak = checkpoint["run"].get("streak", 0)
    return {"health": {"high_streak": streak, "exploded_streak": streak}} | checkpoint


def _reader_as_settings(settings: Entries) -> Entries:
    """Release 1's reader, which had no number, trained on masks too. It and release 2's knew images by their files."""
    reader, settings = settings.get("reader_version", 1), without(settings, "reader_version")
    if "fingerprint" not in settings:
        return settings
    if reader == 1 and settings.get("use_images") != "listed":
        settings["use_images"] = "all"
    return settings | {"splits_by_file": reader in (1, 2)}


def _labels_by_nearest(settings: Entries) -> Entries:
    """Release 2's filter auto took any picture of few flat colours for a label map."""
    return settings | {key: "labels" for key in ("resize_filter", "condition_filter") if settings.get(key) == "auto"}


def _mixture_unscreened(settings: Entries) -> Entries:
    return {"mixture_screened": False} | settings if settings.get("mixture_clusters") else settings


def _kind_from_keys(settings: Entries) -> Entries:
    """Format version 1 told a model's kind only by which keys it had."""
    marks = {"own_network": "own-network", "network": "network", "train_text_encoder": "text-to-image"}
    kind = next((kind for key, kind in (marks | {"objective": "pipeline"}).items() if key in settings), "module")
    return {"kind": kind} | settings


def _preferred_precision(settings: Entries) -> Entries:
    preferred = {"preferred_precision": "bf16"} if settings.get("bf16_by_default") else {}
    return without(settings, "bf16_by_default") | preferred


# What a model did before there was a setting for it. An old config.toml must not take these from today's recipes.
_OFF = {
    "feature_loss": 0.0,
    "critic_loss": 0.0,
    "repa_loss": 0.0,
    "loss_scale": 1.0,
    "loss_zoom": 0.0,
    "least_noise_factor": 1.0,
    "head_start": False,
    "hidden_classes": 0,
    "augment": 0.0,
    "mixture_steps": 0,
    "mixture_until": 1.0,
    "restore_colour": False,
}
_OFF_FOR_TEXT = {
    "caption_marks": False,
    "buckets": False,
    "cache_latents": False,
    "cache_text": False,
    "base_precision": "fp32",
}

_SETTINGS: Table = [
    (2, _reader_as_settings),
    # Typed prompts and the data's captions shared this key, so none of them can be taken for public.
    (2, _rename("preview_prompts", "preview_captions", beside="base_fingerprint")),
    (2, _mixture_unscreened),
    (2, _kind_from_keys),
    (2, _preferred_precision),
    (2, _add("preferred_precision", "no", beside="accumulate")),
    (2, _labels_by_nearest),
    (2, _add_where("channels", bits=8, bands=False)),
    (2, _add_where("condition_channels", condition_bits=8, condition_bands=False, condition_growth=1.0)),
    (2, _add_where("condition_data", pair_names=["*", "*"])),
    (2, _add_where("lora_rank", domain_guidance=1.0)),
    (2, _add_where("class_conditional", class_repeats=1, noise_by_class=False)),
    *((2, _add(key, value=False, beside="fingerprint")) for key in ("crops", "pixel_art")),
    *((2, _add(key, value, beside="network")) for key, value in _OFF.items()),
    *((2, _add(key, value, beside="train_text_encoder")) for key, value in _OFF_FOR_TEXT.items()),
]
"""Of a checkpoint, a config.toml or an export. Only a run on our data has `fingerprint`."""

_RUN: Table = [
    (2, _add("copies", {})),
    (2, _add("bases_searched", value=False)),
    (2, _add("held_out", None)),
    (2, _add("held_out_since", 0)),
]
"""Of a checkpoint's `run` entry."""

_CHECKPOINT: Table = [
    (2, _health_from_skips),
    (2, _add("images", {})),
]
"""Of a checkpoint's own keys. It may have a shape in place of each tensor."""


def migrate_checkpoint(checkpoint: Entries, path: Path) -> Entries:
    """Return a checkpoint in today's format. Another trainer's has no version, and stays as it is."""
    if "format_version" not in checkpoint:
        return checkpoint
    version = checkpoint["format_version"]
    settings = migrate_settings(checkpoint.get("settings", {}), version, path)
    run = _apply(_RUN, checkpoint.get("run", {}), version)
    parts = {"settings": settings, "run": run, "format_version": FORMAT_VERSION}
    return _apply(_CHECKPOINT, checkpoint | parts, version)


def migrate_settings(settings: FlatSettings, version: object, path: Path) -> FlatSettings:
    """Return settings of some format version as today's. A newer version is refused."""
    if not isinstance(version, int):
        raise NewerFormat(f"{path} has the format version {version!r}, which must be a whole number without quotes.")
    if version > FORMAT_VERSION:
        raise NewerFormat(
            f"{path} has format version {version}, and this ddpm-trainer reads up to {FORMAT_VERSION}. Upgrade it."
        )
    return _apply(_SETTINGS, settings, version)


def migrate_scores(scores: Entries) -> Entries:
    """Return the content of a scores.json as today's. Release 2's share of copies missed too many to be shown."""
    return scores if "weights_id" in scores or not scores else without(scores, "copies") | {"weights_id": None}


def read_run_config(path: Path) -> FlatSettings | None:
    """Return the settings in a TOML file if a run wrote it, and None if it is a user's own."""
    table = read_toml(path)
    return _settings_in(table, path) if "format_version" in table else None


def read_any_config(path: Path) -> FlatSettings:
    """Return the settings in a TOML file, whether a run or a user wrote it."""
    return _settings_in(read_toml(path), path)


def _settings_in(table: Entries, path: Path) -> FlatSettings:
    return migrate_settings(without(table, "format_version"), table.get("format_version", FORMAT_VERSION), path)


def _apply(table: Table, entries: Entries, version: int) -> Entries:
    for since, change in table:
        if version < since:
            entries = change(entries)
    return entries
