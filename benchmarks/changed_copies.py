"""How many changed copies of training images are found, and how many held-out pictures are accused of being copies.

    python -m benchmarks.changed_copies [DATA] [--image-size 64] [--sheet accused.png]

Without DATA it takes the bundled Fashion-MNIST. A set without a test split has a random fifth held out. Half of the
images that are copied get near twins among the training images first, since a twin is what hides a copy.
"""

import io
import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from benchmarks.common import new_parser, print_table, silenced
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.data.likeness.distance import Thumbnails
from ddpm_trainer.data.likeness.search import Index

_HELD_OUT_SHARE = 0.2
_TWINS_EACH = 3
_NEARLY_EQUAL = 8  # of 255: the root mean square difference up to which two pictures' pixels count as equal
_PAIRS_IN_A_ROW, _MOST_PAIRS, _TILE = 8, 96, 96

Change = Callable[[Image.Image, np.random.Generator], Image.Image]


def _either_way(amount: float, random: np.random.Generator) -> float:
    return amount * random.choice([-1, 1])


def brightness(picture: Image.Image, random: np.random.Generator, amount: float = 0.25) -> Image.Image:
    return ImageEnhance.Brightness(picture).enhance(1 + _either_way(amount, random))


def contrast(picture: Image.Image, random: np.random.Generator) -> Image.Image:
    return ImageEnhance.Contrast(picture).enhance(1 + _either_way(0.3, random))


def colour(picture: Image.Image, random: np.random.Generator) -> Image.Image:
    """Turn the hue by a tenth of the circle, and give each channel a gamma of its own. Grey gets only the gamma."""
    hue, *others = picture.convert("RGB").convert("HSV").split()
    turn = round(_either_way(25, random))
    turned = Image.merge("HSV", [hue.point(lambda value: (value + turn) % 256), *others]).convert("RGB")
    values = 255 * (np.asarray(turned) / 255) ** random.uniform(0.7, 1.4, 3)
    return Image.fromarray(values.round().astype(np.uint8)).convert(picture.mode)


def jpeg(picture: Image.Image, random: np.random.Generator, quality: int = 30) -> Image.Image:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=quality)
    return Image.open(file)


def blur(picture: Image.Image, random: np.random.Generator) -> Image.Image:
    return picture.filter(ImageFilter.GaussianBlur(picture.width / 40))


def noise(picture: Image.Image, random: np.random.Generator) -> Image.Image:
    values = np.asarray(picture)
    return Image.fromarray(random.normal(values, 10).round().clip(0, 255).astype(np.uint8))


def mirror(picture: Image.Image, random: np.random.Generator) -> Image.Image:
    return ImageOps.mirror(picture)


def move(
    picture: Image.Image, random: np.random.Generator, shift: float = 0, zoom: float = 0, degrees: float = 0
) -> Image.Image:
    """Shift by a share of each side, zoom in or out and turn, about the middle. What comes into view is black."""
    angle, scale = math.radians(_either_way(degrees, random)), 1 + _either_way(zoom, random)
    linear = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]) / scale
    middle = np.array(picture.size) / 2
    offset = middle - linear @ middle + [_either_way(shift, random) * side for side in picture.size]
    matrix = np.column_stack([linear, offset]).flatten().tolist()
    return picture.transform(picture.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


def crop(picture: Image.Image, random: np.random.Generator, share: float = 0.6) -> Image.Image:
    left, top = random.uniform(0, 1 - share, 2) * picture.size
    box = (left, top, left + share * picture.width, top + share * picture.height)
    return picture.resize(picture.size, Image.Resampling.BILINEAR, box)


_SMALL_MOVE = partial(move, shift=0.03, zoom=0.05, degrees=4)
_TO_A_TWIN: Sequence[Change] = [partial(brightness, amount=0.03), partial(move, shift=0.005), partial(jpeg, quality=90)]

CHANGES: dict[str, Sequence[Change]] = {
    "None": [],
    "Brightness by 25%": [brightness],
    "Contrast by 30%": [contrast],
    "Hue and gamma": [colour],
    "JPEG at quality 30": [jpeg],
    "Blur of 1/40 of the side": [blur],
    "Noise of 10 in 255": [noise],
    "Mirror": [mirror],
    "Shift by 6% both ways": [partial(move, shift=0.06)],
    "Zoom by 10%": [partial(move, zoom=0.1)],
    "Turn by 8 degrees": [partial(move, degrees=8)],
    "Mirror, brightness and JPEG": [mirror, brightness, jpeg],
    "Shift 3%, zoom 5%, turn 4 degrees": [_SMALL_MOVE],
    "The same with hue and blur": [_SMALL_MOVE, colour, blur],
    "Crop to 60% of each side": [crop],
}


def changed(pixels: np.ndarray, changes: Sequence[Change], random: np.random.Generator) -> np.ndarray:
    """Return uint8 [n, height, width, 1 or 3] after each of the changes in turn."""
    results = []
    for values in pixels:
        picture = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        for change in changes:
            picture = change(picture, random)
        results.append(np.asarray(picture).reshape(values.shape))
    return np.stack(results)


def index_of(pixels: np.ndarray) -> tuple[Index, np.ndarray]:
    """Return the index that a run on these images would search, and the images in its order."""
    with tempfile.TemporaryDirectory() as folder, silenced():
        np.save(path := Path(folder, "images.npy"), pixels)
        reading = ReadingOptions(data=str(path), image_size=pixels.shape[1:3])
        training = DataReader(print, keep_cache=False).examples(str(path), reading, with_twins=True)
    store, rows = training.store, training.rows
    return Index(Thumbnails(store.pixels, rows), groups=torch.from_numpy(store.twins[rows])), store.pixels[rows]


def have_equal_pixels(pixels: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return which images nearly equal one of the others, pixel by pixel. This owes nothing to the notion on trial."""
    these, those = (torch.tensor(each).flatten(1).float() for each in (pixels, others))
    return (torch.cdist(these, those).amin(1) <= _NEARLY_EQUAL * these.shape[1] ** 0.5).numpy()


def sheet_of(lefts: np.ndarray, rights: np.ndarray) -> Image.Image:
    """Return pairs of images side by side, in rows."""
    width, height = 2 * _TILE + 12, _TILE + 6
    sheet = Image.new("RGB", (_PAIRS_IN_A_ROW * width, max(1, math.ceil(len(lefts) / _PAIRS_IN_A_ROW)) * height))
    for number, pair in enumerate(np.concatenate([lefts, rights], axis=2)):
        picture = Image.fromarray(np.broadcast_to(pair, (*pair.shape[:2], 3))).resize((2 * _TILE, _TILE))
        sheet.paste(picture, (number % _PAIRS_IN_A_ROW * width, number // _PAIRS_IN_A_ROW * height))
    return sheet


def _share(marks: np.ndarray) -> str:
    return f"{marks.sum():,} of {len(marks):,} ({marks.sum() / max(1, len(marks)):.1%})"


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("data", nargs="?", help="anything that --data takes")
    parser.add_argument("--image-size", type=int, help="default: as in training")
    parser.add_argument("--count", type=int, default=200, help="training images that are copied")
    parser.add_argument("--sheet", type=Path, help="shows accused pictures, each with the training image on its right")
    flags = parser.parse_args(arguments)
    random = np.random.default_rng(0)

    with silenced():
        store = open_store(flags.data, ReadingOptions(data=flags.data, image_size=flags.image_size))
    is_held_out = store.held_out.astype(bool)
    if not is_held_out.any():
        is_held_out = random.permutation(len(store)) < _HELD_OUT_SHARE * len(store)
    training, held_out = store.pixels[~is_held_out], store.pixels[is_held_out]
    originals = training[random.permutation(len(training))[: flags.count]]
    twins = changed(originals[::2].repeat(_TWINS_EACH, axis=0), _TO_A_TWIN, random)
    index, indexed = index_of(np.concatenate([training, twins]))
    print(f"{len(training):,} training images of {'x'.join(map(str, training.shape[1:]))}, and {len(twins):,} twins")

    def found(changes: Sequence[Change]) -> str:
        copies = changed(originals, changes, random)
        return f"{index.neighbours(Thumbnails(copies)).are_same[:, 0].float().mean():.1%}"

    print_table(["Change", "Found"], ([name, found(changes)] for name, changes in CHANGES.items()))

    neighbours = index.neighbours(Thumbnails(held_out))
    is_accused, is_duplicate = neighbours.are_same[:, 0].numpy(), have_equal_pixels(held_out, training)
    print(f"Accused, of all held-out pictures: {_share(is_accused)}")
    print(f"Accused, of those that nearly equal a training image: {_share(is_accused[is_duplicate])}")
    print(f"Accused, of the others: {_share(is_accused[~is_duplicate])}")
    if flags.sheet:
        shown = np.sort(random.permutation(np.flatnonzero(is_accused & ~is_duplicate))[:_MOST_PAIRS])
        sheet_of(held_out[shown], indexed[neighbours.places[:, 0].numpy()[shown]]).save(flags.sheet)


if __name__ == "__main__":
    main()
