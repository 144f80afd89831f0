"""Where to look for what a stored model does not hold itself: its base, and its autoencoder.

A run has their paths. An export has only their names, so this machine notes where it has seen them, by fingerprint.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.core.files import atomic_write
from ddpm_trainer.core.locations import absolute_model, is_bare_name
from ddpm_trainer.core.text import hash_of
from ddpm_trainer.data.cache import default_cache_dir
from ddpm_trainer.data.private_cache import own_folder, private_folder
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.exports import EXPORT_NAME

T = TypeVar("T")

_MOST_REMEMBERED = 8  # for one fingerprint


class Place(NamedTuple):
    """Where a model may be."""

    location: str
    config: str | None = None
    """The --base-config of a single file."""


@dataclass(frozen=True)
class Whereabouts:
    """What a caller says of where a model's base and autoencoder are."""

    base: str | None = None
    base_config: str | None = None
    vae: str | None = None
    is_a_hint: bool = False
    """Whether they may be wrong or beside the point. Otherwise a user has named them, and nothing else will do."""

    @classmethod
    def as_in(cls, spec: ModelSpec) -> "Whereabouts":
        """Return the places of an open model, as a hint for another of the same run."""
        base, vae = spec.base, spec.autoencoder
        location, config = (base.base, base.base_config) if base else (None, None)
        return cls(location, config, vae.vae if vae else None, is_a_hint=True)


UNSAID = Whereabouts()


@dataclass(frozen=True)
class Wanted:
    """A base or an autoencoder, as the checkpoint or the export in `file` names it."""

    file: Path
    stored: Place
    fingerprint: str
    what: str
    advice: str
    """A sentence on how to say where it is."""

    def find(self, open_at: Callable[[Place], T], given: Place | None, known: Sequence[Place], *, insist: bool) -> T:
        """Return it from the first place that has it. `open_at` must raise for weights with another fingerprint.

        `known` are the places that the run folder tells of. With `insist`, a `given` place is the only one.
        """
        is_only_named = is_bare_name(self.stored.location)
        places = [*known, *(_recall(self.fingerprint) if is_only_named else [self.stored])]
        if given:
            places = [given] if insist else [given, *places]
        fault = "It is not part of the export."
        for place in dict.fromkeys(place for place in places if not self._is_the_file_itself(place)):
            try:
                found = open_at(place)
            except TrainerError as error:
                fault = str(error)
                continue
            if is_only_named:
                remember(self.fingerprint, place)
            return found
        name = f", {self.stored.location}" if is_only_named else ""
        raise TrainerError(f"This model needs its {self.what}{name}. {self.advice} {fault}")

    def _is_the_file_itself(self, place: Place) -> bool:
        path = Path(place.location).expanduser()
        return self.file.resolve() in (path.resolve(), (path / EXPORT_NAME).resolve())


def remember_places_of(spec: ModelSpec) -> None:
    """Note where a model's base and autoencoder are, so that its export will find them on this machine."""
    if spec.base and spec.required_base:
        remember(spec.base.base_fingerprint, Place(spec.base.base, spec.base.base_config))
    if vae := spec.autoencoder:
        remember(vae.vae_fingerprint, Place(vae.vae))


def remember(fingerprint: str, place: Place) -> None:
    """Note a place in the cache. If that cannot be written, the user has only to name the place again."""
    place = Place(absolute_model(place.location), place.config and absolute_model(place.config))
    if place in (earlier := _recall(fingerprint))[:1]:
        return
    path, places = _note_of(fingerprint), list(dict.fromkeys([place, *earlier]))
    with suppress(OSError, TrainerError):
        (private_folder(default_cache_dir()) / path.parent.name).mkdir(exist_ok=True)
        with atomic_write(path) as file:
            file.write(json.dumps(places[:_MOST_REMEMBERED]).encode())


def _recall(fingerprint: str) -> list[Place]:
    with suppress(OSError, ValueError, TypeError):
        return [Place(*entry) for entry in json.loads(_note_of(fingerprint).read_bytes())]
    return []


def _note_of(fingerprint: str) -> Path:
    # The fingerprint is text from someone else's file, so it cannot be a file's name as it is.
    return own_folder(default_cache_dir()) / "places" / hash_of(fingerprint)
