"""Whether a set of photographs can be raced on. It is asked first, since a peer would object only hours later."""

from pathlib import Path

from benchmarks.common import Row
from benchmarks.race.sets import OwnImages
from ddpm_trainer.config.data import UsageOptions
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.errors import TrainerError

SIDES = (32, 64, 128, 256)
"""lightweight-gan takes only powers of two, from 32."""

_FEWEST_IMAGES = 100  # in each split. denoising-diffusion-pytorch trains on no fewer, and a score needs as many.


def admit(images: OwnImages, rows: list[Row], work: Path) -> str:
    """Return the set's fingerprint, or refuse it. Its name must mean the same images in the results and in `work`."""
    dataset = DataReader(print).dataset(images.reading, UsageOptions(held_out=0))
    tested = len(dataset.held_out.rows) if dataset.held_out else 0
    if min(len(dataset.training.rows), tested) < _FEWEST_IMAGES:
        raise TrainerError(
            f"The race needs {_FEWEST_IMAGES} or more images in each of train/ and test/, and {images.path} has "
            f"{len(dataset.training.rows)} and {tested}."
        )
    if dataset.spec.reading.channels != 3:
        raise TrainerError(f"The race needs colour images without transparency, unlike those of {images.path}.")

    fingerprint = dataset.spec.usage.fingerprint
    note = work / f"{images}.fingerprint"
    earlier = {row["fingerprint"] for row in rows if row["images"] == str(images)}
    earlier |= {note.read_text()} if note.exists() else set()
    if earlier - {fingerprint}:
        raise TrainerError(f"Other images have been raced as {images}. Rename these, or give new --results and --work.")
    work.mkdir(parents=True, exist_ok=True)
    note.write_text(fingerprint)
    return fingerprint
