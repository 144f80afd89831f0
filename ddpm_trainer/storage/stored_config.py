"""Which of the settings in a run folder's config.toml a launch inherits."""

from contextlib import suppress
from pathlib import Path

from ddpm_trainer.config.layers import Layer, Layers
from ddpm_trainer.config.section import DERIVED, FIXED, TRANSIENT, Sections, fields_of, select
from ddpm_trainer.config.toml import NewerFormat
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.divergence import Divergence
from ddpm_trainer.storage.migrate import read_run_config

_MOST_KEYS_SHOWN = 5
_PLACES_OF_DATA = ("data", "val_data", "condition_data", "val_condition_data", "metadata")


def read_own_config(path: Path, sections: Sections, warnings: list[str]) -> Layer | None:
    """Return the settings in a config.toml, if a run wrote it and it can be read."""
    if not path.exists():
        return None
    try:
        config = read_run_config(path)
        return None if config is None else Layer.checked(select(config, *sections), sections, str(path))
    except NewerFormat:
        raise
    except TrainerError as error:
        warnings.append(f"{error} It is set aside.")
        return None


def completed(config: Layer, saved: Layer, sections: Sections, warnings: list[str]) -> Layer:
    """Return a config with the checkpoint's settings for any that it has lost, as by being cut short."""
    merged = Layers(sections, given=(config,), stored=saved).merged
    fields = fields_of(sections)
    if lost := [key for key in merged.flat if key not in config.flat and DERIVED not in fields[key].metadata]:
        more = f" and {len(lost) - _MOST_KEYS_SHOWN} more" if len(lost) > _MOST_KEYS_SHOWN else ""
        warnings.append(f"config.toml lacks {', '.join(lost[:_MOST_KEYS_SHOWN])}{more}; the checkpoint's values hold.")
    return merged


def without_the_cause(config: Layer, divergence: Divergence | None, saved: Layer) -> Layer:
    """Return a config with the checkpoint's values in place of those that the run has diverged with."""
    steering = divergence.steering if divergence else {}
    return config.with_values_of(saved, [key for key, value in steering.items() if config.flat.get(key) == value])


def relies_on_config(options: Layers, config: Layer) -> bool:
    """Return whether a command for a folder without a checkpoint leaves it to the config to say what the run is.

    It does if it gives no setting, or leaves out the data and contradicts nothing. Any other is whole by itself, and
    must give the run that it would give in an empty folder.
    """
    given, fields = options.merged_given.flat, fields_of(options.sections)
    gives_only_the_folder = "out" in given and all(TRANSIENT in fields[key].metadata for key in given)
    leaves_out_the_data = "data" in config.flat and "data" not in given
    defining = [key for key in given if FIXED in fields[key].metadata or key == "from_"]
    agrees = all(given[key] == config.flat.get(key) for key in defining)
    return gives_only_the_folder or (leaves_out_the_data and agrees)


def with_latest_places(saved: Layer, config_path: Path) -> Layer:
    """Return a checkpoint's settings with the places where its run's last launch found the same data."""
    with suppress(TrainerError):
        config = read_run_config(config_path) or {}
        if config.get("fingerprint") == saved.flat.get("fingerprint"):
            return saved.with_values_of(Layer(config), _PLACES_OF_DATA)
    return saved
