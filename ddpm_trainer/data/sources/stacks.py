"""A stack of images in an array, of any layout and range of values, as entries of bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ddpm_trainer.data.entries import Container, Entry, Findings, Unusable
from ddpm_trainer.data.images.value_ranges import Range, ValueRanges, extent_of, to_bytes

_CHANNEL_COUNTS = (1, 3, 4)


def container_of(
    images: np.ndarray,
    name: str,
    prefix: str,
    labels: np.ndarray | None,
    class_names: Sequence[str] = (),
    *,
    held_out: bool = False,
) -> Container:
    """Return the stack in the file `name`, with its values as they are. `as_bytes` scales them."""
    images = _channels_last(images)
    if labels is not None and len(labels) != len(images):
        raise Unusable(f"has {len(images)} images and {len(labels)} labels")

    def entries() -> Iterator[Entry]:
        for index, image in enumerate(np.asarray(images)):
            label = None if labels is None else _label_text(labels[index].item(), class_names)
            yield Entry(f"{prefix}{index}", image, label, held_out=held_out)

    return Container(len(images), entries, class_names, name, extent_of(images))


def as_bytes(containers: list[Container], ranges: ValueRanges, findings: Findings) -> list[Container]:
    """Return the containers with all their stacks scaled alike, so that a dark image or a dark file stays dark."""
    for container in containers:
        if container.extent:
            ranges.add(container.extent)

    scaled = []
    refused = set()
    for container in containers:
        try:
            if container.extent:
                container = _scaled(container, ranges.range_of(container.extent))
            scaled.append(container)
        except Unusable as error:
            findings.skipped.append((container.name, str(error)))
            refused.add(container.name)
    return [container for container in scaled if container.name not in refused]  # a file is skipped whole


def _scaled(container: Container, black_and_white: Range) -> Container:
    def entries() -> Iterator[Entry]:
        for entry in container.entries():
            yield entry._replace(content=to_bytes(np.asarray(entry.content), *black_and_white))

    return replace(container, entries=entries)


def _label_text(value: str | float, class_names: Sequence[str]) -> str:
    """Return a label as text. A number stands for the class name at that place, if there is one."""
    if isinstance(value, str):
        return value
    if 0 <= value < len(class_names):
        return class_names[int(value)]
    return f"{value:.12g}"


def _channels_last(array: np.ndarray) -> np.ndarray:
    """Return a view of the images as [n, height, width, channels]."""
    if array.size and array.ndim == 3:
        is_one_image = array.shape[2] in _CHANNEL_COUNTS  # or else a stack of grey ones
        return array[None] if is_one_image else array[..., None]
    if array.size and array.ndim == 4:
        if array.shape[3] in _CHANNEL_COUNTS:
            return array
        if array.shape[1] in _CHANNEL_COUNTS:
            return array.transpose(0, 2, 3, 1)
    raise Unusable(
        f"has shape {list(array.shape)}; images are [n, H, W], [n, H, W, C] or [n, C, H, W], C being 1, 3 or 4"
    )
