"""A mask marks the same pixels, however it was saved."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from ddpm_trainer import TrainerError
from ddpm_trainer.data.images.masks import doubt_about
from ddpm_trainer.data.images.picture import read_mask, read_whole
from tests.data.test_pairs import read, save
from tests.helpers import noise_picture

OBJECTS = np.zeros((48, 48), np.uint8)
for place in range(3):
    OBJECTS[3 + 15 * place : 13 + 15 * place, 5 + 13 * place : 16 + 13 * place] = place + 1
MARKED = OBJECTS > 0
PHOTO = Image.fromarray(np.random.default_rng(0).integers(20, 236, (4, 4, 3), np.uint8)).resize((48, 48))


def coloured(*colours):
    return Image.fromarray(np.array(colours, np.uint8)[OBJECTS])


def with_palette(*colours):
    mask = Image.fromarray(OBJECTS)
    mask.putpalette(np.ravel(colours).tolist())
    return mask


def with_opacity(picture, is_opaque):
    return Image.fromarray(np.dstack([np.asarray(picture.convert("RGB")), np.uint8(255) * is_opaque]))


VOC = (0, 0, 0), (128, 0, 0), (0, 128, 0), (0, 0, 64)
WAYS = {
    "white on black.png": coloured(0, 255, 255, 255),
    "one bit.png": Image.fromarray(MARKED),
    "zeros and ones.png": coloured(0, 1, 1, 1),
    "numbers.png": Image.fromarray(OBJECTS),
    "numbers and a void.png": coloured(0, 1, 7, 255),
    "numbers in 16 bits.png": Image.fromarray(OBJECTS.astype(np.uint16)),
    "floats.tif": Image.fromarray(MARKED.astype(np.float32)),
    "palette.png": with_palette(*VOC),
    "colours.png": coloured(*VOC),
    "colour map.png": coloured((68, 1, 84), *[(253, 231, 37)] * 3),
    "white on black.jpg": coloured(0, 255, 255, 255),
    "greys.jpg": coloured(0, 128, 192, 255),
    "erased copy.png": with_opacity(PHOTO, ~MARKED),
    "black with holes.png": with_opacity(Image.new("L", PHOTO.size), ~MARKED),
    "black strokes.png": with_opacity(Image.new("L", PHOTO.size), MARKED),
    "white strokes.png": with_opacity(Image.new("L", PHOTO.size, 255), MARKED),
    "opaque alpha.png": coloured(0, 255, 255, 255).convert("RGBA"),
}


@pytest.mark.parametrize("name", WAYS)
def test_every_way_to_save_a_mask_marks_the_same_pixels(name):
    WAYS[name].save(name)
    mask = read_mask(name)[..., 0]
    assert ((mask > 127) == MARKED).all()
    assert doubt_about(mask) is None


def test_a_feathered_edge_stays_soft():
    soft = coloured(0, 255, 255, 255).filter(ImageFilter.GaussianBlur(1.5))
    assert np.abs(read_mask(soft)[..., 0] - np.asarray(soft, int)).max() <= 26


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_photograph_is_no_mask(mode):
    with pytest.raises(TrainerError, match="looks like a photograph"):
        read_mask(PHOTO.convert(mode))


@pytest.mark.parametrize(("speck", "rest", "words"), [(255, 0, "only 1 pixel"), (0, 255, "invert"), (255, 255, "100%")])
def test_a_mask_of_nearly_nothing_or_nearly_everything_is_doubted(speck, rest, words):
    mask = np.full((64, 64), rest, np.uint8)
    mask[5, 5] = speck
    assert words in doubt_about(read_mask(Image.fromarray(mask)))


def read_with_masks(masks, warn=print):
    for seed, (name, mask) in enumerate(masks.items()):
        save(noise_picture(seed, (48, 48)), f"photos/{name}.png")
        save(Image.fromarray(mask), f"masks/{name}.png")
    return read(warn, data="photos", mask_data="masks", with_masks=True).training


def test_the_mask_of_a_numbered_image_is_no_part_of_anothers():
    masks = {name: number == OBJECTS for number, name in enumerate(("cell", "cell_1", "cell_2"), start=1)}
    store = read_with_masks(masks).store
    assert store.has_partners.all()
    assert np.array_equal(store.values[:][..., 3] > 0, [masks[name[:-4]] for name in store.names()])


@pytest.mark.parametrize(("mask", "is_doubted"), [(MARKED, False), (np.ones_like(MARKED), True)])
def test_training_doubts_masks_that_cover_everything_but_not_some_empty_ones(mask, is_doubted):
    said = []
    read_with_masks({"a": mask, "b": np.zeros_like(MARKED), "c": np.zeros_like(MARKED)}, said.append)
    assert any("a.png marks 100%" in line for line in said) == any("Check" in line for line in said) == is_doubted


def test_an_array_with_its_channels_first_is_read_at_any_number_of_them():
    np.save("photo.npy", np.moveaxis(np.asarray(PHOTO), 2, 0))
    assert np.array_equal(read_whole("photo.npy"), PHOTO.convert("RGBA"))


def test_the_specks_in_a_jpeg_of_the_highest_quality_are_no_objects():
    Image.fromarray(MARKED).convert("L").save("mask.jpg", quality=100)
    assert 1 in np.asarray(Image.open("mask.jpg"))
    assert np.array_equal(read_mask("mask.jpg")[..., 0] > 0, MARKED)
