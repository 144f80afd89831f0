"""Where a launch begins, and which settings it may change. Nothing here writes."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ddpm_trainer.config.section import DERIVED, FIXED, Section, Values, check, fields_of, flag, select
from ddpm_trainer.config.toml import NewerFormat, read_toml
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import Checkpoint
from ddpm_trainer.storage.lucidrains import adopt, is_foreign
from ddpm_trainer.storage.run_folder import RunFolder, open_checkpoint

# Going back with other values of these is a new request, where the same command again is a requeued job.
_STEERING = ("lr", "group_lr", "lr_schedule", "warmup_steps", "warmup_epochs", "clip_grad")


@dataclass
class Start:
    listing: list[tuple[str, int]]
    """The folder's checkpoints and their times when this was decided, to tell if another job has saved since."""
    path: Path | None = None
    checkpoint: Checkpoint | None = None
    stored: Values = field(default_factory=dict)
    origin: str | None = None
    """Set if this launch goes back."""
    imported: bool = False
    """The checkpoint is not one of the folder's own."""
    own_config: bool = False
    damaged: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def list_checkpoints(folder: RunFolder) -> list[tuple[str, int]]:
    return sorted((path.name, path.lstat().st_mtime_ns) for path in folder.path.glob("model-*.pt"))


def find_start(folder: RunFolder, given: Values, sections: Iterable[type[Section]]) -> Start:
    sections = list(sections)
    if folder.path.exists() and not folder.path.is_dir():
        raise TrainerError(f"The run folder {folder.path} is a file. Choose another --out.")
    start = Start(list_checkpoints(folder))
    newest = folder.newest()
    start.path, start.checkpoint, start.damaged = newest.path, newest.checkpoint, list(newest.damaged)
    if request := given.get("resume"):
        _go_back(start, folder, request, {key: given[key] for key in _STEERING if key in given})
    if start.checkpoint is None or start.path is None:
        if newest.damaged:
            raise TrainerError(
                f"{next(iter(newest.damaged.values()))} No good checkpoint is left; use a new --out to start again."
            )
    else:
        start.warnings += [f"{reason} Going on from {start.path.name}." for reason in newest.damaged.values()]
        if is_foreign(start.checkpoint):
            start.checkpoint = adopt(start.checkpoint, start.path)
        start.stored = select(start.checkpoint["settings"], *sections)
    if not start.imported and (config := _read_own_config(folder, sections, start)) is not None:
        start.own_config = True
        # Until the first save there is nothing to protect, so a command that disagrees simply starts afresh.
        keys = [key for key, each in fields_of(sections).items() if FIXED in each.metadata or key in ("data", "from_")]
        if start.checkpoint or all(given.get(key, config.get(key)) == config.get(key) for key in keys):
            start.stored = config
    return start


def _go_back(start: Start, folder: RunFolder, request: str, steering: Values) -> None:
    path = folder.milestone(int(request)) if request.isdecimal() else Path(request)
    if request in ("last", "latest") or path.resolve() == folder.path.resolve():
        start.path, start.checkpoint, _ = open_checkpoint(folder.path)
        return
    own = path.parent.resolve() == folder.path.resolve() and path.name in dict(start.listing)
    origin = json.dumps([request if request.isdecimal() else str(path.resolve()), steering], sort_keys=True)
    if start.checkpoint and start.checkpoint.get("run", {}).get("origin") == origin:
        start.warnings.append(f"This run has already gone back to {path}, so it goes on from its newest save.")
        return
    if request.isdecimal() and not own:
        there = ", ".join(map(str, sorted(folder.milestones()))) or "none"
        raise TrainerError(f"There is no milestone {request} in {folder.path}; it has {there}.")
    start.path, start.checkpoint, warnings = open_checkpoint(folder.path / path.name if own else path)
    start.origin, start.imported = origin, not own
    start.warnings += warnings


def _read_own_config(folder: RunFolder, sections: list[type[Section]], start: Start) -> Values | None:
    if not folder.config.exists():
        return None
    try:
        config = read_toml(folder.config)
        return check(select(config, *sections), sections, str(folder.config)) if "format_version" in config else None
    except NewerFormat:
        raise
    except TrainerError as error:
        start.warnings.append(f"{error} It is set aside.")
        return None


def refuse_fixed_changes(start: Start, now: Values, sections: Iterable[type[Section]], complete: bool) -> None:
    """If `now` is not yet `complete`, only the keys in it are compared."""
    if start.checkpoint is None:
        return
    before, foreign = start.checkpoint["settings"], is_foreign(start.checkpoint)
    fixed = {key: each for key, each in fields_of(sections).items() if FIXED in each.metadata}
    # What the user can have typed comes first: it is often the cause of a change in what is derived.
    for key, each in sorted(fixed.items(), key=lambda item: DERIVED in item[1].metadata):
        if (key not in now and (foreign or not complete)) or (foreign and key not in before):
            continue
        old, new = before.get(key, each.default), now.get(key, each.default)
        if old != new:
            change = f"{flag(key)} from {_show(old)} to {_show(new)}" if each.title is None else each.title
            keep = "" if key == "base_fingerprint" else f", and add --from {start.path} to keep the weights"
            raise TrainerError(
                f"Cannot change {change} in the run at {start.path}. Start a new run with another --out{keep}."
            )


def describe_changes(start: Start, now: Values, sections: Iterable[type[Section]]) -> dict[str, str]:
    """A line for each setting that has changed, by its key."""
    if start.checkpoint is None or is_foreign(start.checkpoint):
        return {}
    before, step = start.checkpoint["settings"], start.checkpoint["step"]
    return {
        key: f"after step {step}: {key} changed from {_show(before.get(key))} to {_show(now.get(key))}"
        for key, each in fields_of(sections).items()
        if before.get(key, each.default) != now.get(key, each.default) and key != "calibrated_minutes"
    }


def _show(value: object) -> str:
    return "unset" if value is None else ",".join(map(str, value)) if isinstance(value, list) else str(value)
