"""`ddpm-trainer check-data`: what would be read from some data, what would be skipped, and why."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ddpm_trainer.config.commands import OverwriteOptions, PictureOptions
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.config.given import TRAIN_SECTIONS
from ddpm_trainer.config.inputs import InputOptions, Task, check_inputs
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.section import select
from ddpm_trainer.core.console import say, warn
from ddpm_trainer.core.images import picture_of
from ddpm_trainer.core.locations import is_dataset_name
from ddpm_trainer.core.outputs import refuse_to_replace, write_output
from ddpm_trainer.data.buckets import buckets_of
from ddpm_trainer.data.cache import SizeRule, open_store, with_pixel_art_settled
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.data.images.bucket_sizes import bucket_sizes
from ddpm_trainer.data.images.resize import Cut
from ddpm_trainer.data.inspection import Shown, contact_sheet, describe, describe_pairs, dump_paths
from ddpm_trainer.data.kohya_project import Project, read_project
from ddpm_trainer.data.own_masks import with_masks
from ddpm_trainer.data.pairs import Pairs, cut_of_images, open_pairs, reading_with_inputs, settle_inputs, spares_colour
from ddpm_trainer.data.sources.folders import REPEAT_COUNTS_NOTE
from ddpm_trainer.data.sources.listing import list_files
from ddpm_trainer.data.store import Store
from ddpm_trainer.errors import TrainerError


def check_data(flags: Layer) -> None:
    """Print what the data holds, and write any pictures of it. In those, an image has its input on its left."""
    if project := read_project(flags.section(ReadingOptions).data):
        flags = _with_project(flags, project)
        say("\n".join(project.describe()))
    reading, pictures = flags.section(ReadingOptions), flags.section(PictureOptions)
    overwrite, has_column = flags.section(OverwriteOptions).overwrite, bool(reading.condition_column)
    inputs = check_inputs(flags.section(InputOptions), has_column=has_column, has_val_data=False)
    reading = reading.with_crops_settled(inputs)
    data = Path(str(reading.data))
    _refuse_places_in_the_data(_places_of(reading, inputs, project), pictures)
    _refuse_taken_names(reading, pictures, overwrite=overwrite)

    reading = reading_with_inputs(reading, inputs)
    if not (inputs or reading.crops or pictures.buckets):
        reading = with_pixel_art_settled(reading)
    cut = cut_of_images(reading, inputs)
    if pictures.buckets:
        if inputs or reading.image_size is None:
            raise TrainerError("--buckets needs the base's --image-size, such as 512 or 1024, and no input images.")
        cut, reading = Cut(buckets=bucket_sizes(reading.image_size)), reading.but(bits=8, bands=False)
    reading.refuse_stray_masks(inputs)
    size_rule = SizeRule().for_inputs(inputs, reading)
    store = open_store(reading.data, reading, cut=cut, size_rule=size_rule, spares_colour=spares_colour(inputs))
    if len(store):
        store = DataReader(warn).grouped(store, reading.group_by, "data")
    buckets: Sequence[Store] = buckets_of(store) if pictures.buckets else []
    for line in describe(store, buckets, reading.fit):
        if not (project and REPEAT_COUNTS_NOTE in line):
            say(line)
    if not len(store):
        raise TrainerError(f"No usable image in {data.absolute()}.")
    store, pairs, unpaired = _with_partners(store, reading, inputs, cut)

    spec = settle_inputs(inputs, store, pairs, reading) if inputs else None
    _write_pictures([Shown(each, spec, pairs) for each in buckets or [store]], reading, pictures, overwrite=overwrite)
    skipped = len(store.findings.skipped) + unpaired
    if skipped and reading.strict:
        raise TrainerError(f"--strict refuses the {skipped} skipped above.")


def _with_project(flags: Layer, project: Project) -> Layer:
    """Return the flags over the project's own settings, with its subject's folders as the data."""
    of_project = Layer.checked(select(project.settings, ReadingOptions), (ReadingOptions,), str(project.path))
    return of_project.under(flags, TRAIN_SECTIONS).with_values_of(Layer({"data": project.subject.location}), ["data"])


def _with_partners(
    store: Store, reading: ReadingOptions, inputs: InputOptions | None, cut: Cut
) -> tuple[Store, Pairs | None, int]:
    """Report on any masks and inputs. Return the images with the former, the latter, and the files in no pair."""
    unpaired: list[str] = []

    def tell(faults: Sequence[str], notes: Sequence[str]) -> None:
        unpaired.extend(faults)
        for line in (*(f"Skipped: {fault}" for fault in faults), *notes):
            say(line)

    def as_it_is(other: Store, _: str) -> Store:
        return other

    if reading.with_masks or reading.mask_data:
        store = with_masks(store, reading, cut, tell, as_it_is, keep=True)
    pairs = open_pairs(store, reading, inputs, as_it_is, keep=True) if inputs and inputs.task is Task.PAIRS else None
    for line in describe_pairs(pairs) if pairs else ():
        say(line)
    return store, pairs, len(unpaired) + (len(pairs.faults) if pairs else 0)


def _places_of(reading: ReadingOptions, inputs: InputOptions | None, project: Project | None) -> list[str | Path]:
    places: list[str | Path | None] = [reading.data, reading.mask_data]
    if inputs:
        places += [inputs.condition_data, *(inputs.more_condition_data or ())]
    for subsets in filter(None, (project.subject, project.regularisation) if project else ()):
        places += [subset.folder for subset in subsets.members]
    return list(filter(None, places))


def _refuse_places_in_the_data(folders: Sequence[str | Path], pictures: PictureOptions) -> None:
    for path in filter(None, (pictures.dump, pictures.sheet)):
        if any(Path(path).resolve().is_relative_to(Path(folder).resolve()) for folder in folders):
            raise TrainerError(f"{path} is inside the data, and would be trained on. Choose another place.")


def _refuse_taken_names(reading: ReadingOptions, pictures: PictureOptions, *, overwrite: bool) -> None:
    """Refuse what can be told before decoding. The names in an archive or a table are known only after it."""
    data = str(reading.data)
    outputs = [Path(pictures.sheet)] if pictures.sheet else []
    if pictures.dump and Path(pictures.dump).exists() and Path(data).is_dir():
        outputs += dump_paths((file.name for file in list_files(data)), Path(pictures.dump))
    refuse_to_replace(outputs, overwrite=overwrite, inputs=_files_of(reading))


def _files_of(reading: ReadingOptions) -> Iterator[str]:
    if not is_dataset_name(str(reading.data)):
        yield from (file.path for file in list_files(str(reading.data)))


def _write_pictures(
    shown: Sequence[Shown], reading: ReadingOptions, pictures: PictureOptions, *, overwrite: bool
) -> None:
    if pictures.dump:
        paths = dump_paths((name for part in shown for name in part.names()), Path(pictures.dump))
        refuse_to_replace(paths, overwrite=overwrite, inputs=_files_of(reading))
        images = (picture_of(part.pixels(place)) for part in shown for place in range(len(part)))
        for path, image in zip(paths, images, strict=True):
            write_output(path, partial(image.save, format="PNG"), overwrite=overwrite)
        say(f"Wrote {len(paths):,} image(s) to {pictures.dump}")
    if pictures.sheet:
        write_output(Path(pictures.sheet), partial(contact_sheet(shown).save, format="PNG"), overwrite=overwrite)
        say(f"Wrote {pictures.sheet}")
    else:
        say("To look at them, add --sheet sheet.png")
