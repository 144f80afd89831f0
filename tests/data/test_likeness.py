"""The notion of "the same picture". Its figures on photographs come from benchmarks/changed_copies.py."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from benchmarks.changed_copies import CHANGES, changed
from ddpm_trainer.config.data import ReadingOptions
from ddpm_trainer.data.cache import open_store
from ddpm_trainer.data.likeness import search
from ddpm_trainer.data.likeness.distance import IDENTITY, Thumbnails, distances
from ddpm_trainer.data.likeness.search import Index, find_twins, first_of_linked
from tests.scenes import scene


def scenes(seeds, size=(48, 48), mode="RGB"):
    return np.stack([np.atleast_3d(scene(seed, size).convert(mode)) for seed in seeds])


def nearest(index, pixels):
    """The place of the same picture for each, or -1."""
    found = index.neighbours(Thumbnails(pixels))
    return torch.where(found.are_same[:, 0], found.places[:, 0], -1).numpy()


def with_twins(pixels, each):
    random = np.random.default_rng(0)
    return (pixels.repeat(each, 0) * random.uniform(0.9, 1, (each * len(pixels), 1, 1, 3))).astype(np.uint8)


@pytest.fixture(scope="module", params=["RGB", "L"])
def known(request):
    pixels = scenes(range(100), mode=request.param)
    return pixels, Index(Thumbnails(pixels)), request.param


@pytest.mark.parametrize("change", [name for name in CHANGES if "Crop" not in name])
def test_a_changed_copy_leads_to_its_original(known, change):
    pixels, index, _ = known
    copies = changed(pixels[:20], CHANGES[change], np.random.default_rng(0))
    assert (nearest(index, copies) == np.arange(20)).mean() >= 0.9


def test_other_pictures_are_not_accused(known):
    _, index, mode = known
    assert (nearest(index, scenes(range(100, 160), mode=mode)) == -1).all()


def test_the_distance_is_0_under_any_gain_and_offset_and_2_at_most():
    first, other = Thumbnails(scenes(range(8)))[torch.arange(8)].split(4)
    unmoved = IDENTITY.expand(4, 2, 3)
    assert distances(0.2 + 0.5 * first, first, unmoved).max() < 1e-3
    assert 0.4 < distances(other, first, unmoved).min() <= distances(1 - first, first, unmoved).max() <= 2


def test_a_copy_is_found_at_another_size():
    index = Index(Thumbnails(scenes(range(30), (40, 56))))
    assert nearest(index, scenes([3, 7, 50], (100, 140))).tolist() == [3, 7, -1]


def test_what_lies_under_transparency_does_not_count():
    sprites = scenes(range(30), mode="RGBA")
    sprites[..., 3] = np.where(sprites[..., 1] < 110, 255, 0)
    painted_over = np.where(sprites[..., 3:] == 0, scenes(range(30, 60), mode="RGBA") * [1, 1, 1, 0], sprites)
    assert (nearest(Index(Thumbnails(sprites)), painted_over.astype(np.uint8)) == np.arange(30)).all()


def test_the_set_decides_how_near_the_same_picture_is():
    """Pictures that share all but a corner are different ones among their like, and the same among strangers."""
    alike = scenes([0]).repeat(301, 0)
    alike[:, 12:26, 12:26] = scenes(range(1, 302), (14, 14))
    assert nearest(Index(Thumbnails(alike[1:])), alike[:2]).tolist() == [-1, 0]
    among_strangers = np.concatenate([alike[1:2], scenes(range(400, 440))])
    assert nearest(Index(Thumbnails(among_strangers)), alike[:1]).tolist() == [0]


@pytest.mark.parametrize("kind", ["trouser", "ankle-boot", "t-shirt"])
def test_different_things_of_one_kind_on_a_plain_ground_are_not_chained_into_twins(kind):
    bundled = open_store(None, ReadingOptions())
    (label,) = (number for number, name in enumerate(bundled.classes) if kind in name)
    assert len(set(find_twins(Thumbnails(bundled.pixels, np.flatnonzero(bundled.labels == label)[-200:])))) >= 190


@pytest.mark.parametrize("each", [2, 12, 300])
def test_a_burst_of_any_length_is_one_set_of_twins_and_hides_no_copy(each):
    pixels = np.concatenate([with_twins(scenes([0]), each), scenes(range(1, 31))])
    firsts = find_twins(Thumbnails(pixels))
    assert firsts.tolist() == [0] * each + list(range(each, each + 30))
    index = Index(Thumbnails(pixels), groups=torch.from_numpy(firsts))
    assert 0 <= nearest(index, scenes([0]))[0] < each


def test_a_large_set_is_searched_in_parts_whose_work_grows_as_the_set_does(monkeypatch):
    sizes = []
    monkeypatch.setattr(search, "LARGEST_PART", 50)
    monkeypatch.setattr(search, "Index", lambda part, describe: sizes.append(len(part)) or Index(part, describe))
    firsts = find_twins(Thumbnails(with_twins(scenes(range(100)), 2)))
    assert max(sizes) <= 50 and sum(sizes) == 2 * 200
    assert (firsts // 2 == np.arange(200) // 2).all() and len(set(firsts)) <= 102


@pytest.mark.parametrize("shape", [(1, 8, 8, 3), (2, 1, 1, 1), (5, 1, 40, 4), (3, 16, 16, 3)])
def test_flat_and_tiny_pictures_give_finite_distances(shape):
    pixels = np.zeros(shape, np.uint8) + np.arange(shape[0], dtype=np.uint8)[:, None, None, None]
    found = Index(Thumbnails(pixels)).neighbours(Thumbnails(pixels))
    assert found.distances.isfinite().all() and found.gaps.isfinite().all()
    assert len(find_twins(Thumbnails(pixels))) == shape[0]


def test_a_thumbnail_is_pillows():
    picture = scene(0, (96, 64))
    expected = np.asarray(picture.convert("L").resize((32, 32), Image.Resampling.BILINEAR)) / 255
    assert np.abs(Thumbnails(np.array(picture)[None])[torch.arange(1)][0].numpy() - expected).max() < 0.01


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=15))
def test_linked_places_are_scipys_connected_components(links):
    rows, columns = np.array(links, int).reshape(-1, 2).T
    _, labels = connected_components(coo_array((np.ones(len(links)), (rows, columns)), (12, 12)), directed=False)
    assert first_of_linked(12, links).tolist() == [labels.tolist().index(label) for label in labels]
