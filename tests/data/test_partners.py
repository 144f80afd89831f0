"""Names that differ by a word for their role are paired, and different pictures never are."""

import random
import string

import pytest

from ddpm_trainer import TrainerError
from ddpm_trainer.data.sources.partners import match, one_each


def paired(pictures, partners):
    chosen, _ = one_each(match(pictures, partners), pictures, partners, "input")
    return {name: partners[place] for name, place in zip(pictures, chosen, strict=True) if place is not None}


@pytest.mark.parametrize(
    ("picture", "partner", "shown"),
    [
        ("{n:04}", "{n:04}x4", "* with *x4"),
        ("{s}/{t}/{t}_{n:06}_000019_leftImg8bit", "{s}/{t}/{t}_{n:06}_000019_gtFine_color", "gtFine_color"),
        ("{k:04}_001_L/{k:04}_GT_SRGB_01{m}", "{k:04}_001_L/{k:04}_NOISY_SRGB_01{m}", "*_GT_* with *_NOISY_*"),
        ("{t}/{t} ({n})", "{t}/{t} ({n})_mask", "* with *_mask"),
        ("{t}/images/img_{n}", "{t}/labels/lbl_{n}", "labels/lbl_*"),
        ("{t}/{n}", "{t}/masks/{n}", "masks/*"),
        ("{t}/{n}", "masks/{t}/{n}", "masks/*"),
        ("{t}_{k}_{m}", "{t}_mask_{k}_{m}", "mask"),
        ("input_{n}", "{n}_target", "input_* with *_target"),
        ("DIV2K_HR/{n:04}", "DIV2K_LR_bicubic/X2/{n:04}x2", "x2"),
        ("case_{n:03}_0000", "case_{n:03}", "_0000"),
        ("{k}_{m}_A", "{k}_{m}_B", "*_A with *_B"),
    ],
)
def test_the_names_of_public_sets(picture, partner, shown):
    fields = [{"n": n, "k": n // 2, "m": n % 2, "s": ("train", "val")[n > 8], "t": "abc"[n // 4]} for n in range(12)]
    pictures, partners = ([f"{pattern.format(**each)}.png" for each in fields] for pattern in (picture, partner))
    assert paired(pictures[1:], partners[-2::-1]) == dict(zip(pictures[1:-1], partners[1:-1], strict=True))
    assert shown in str(match(pictures, partners).rule)


def word(generator, shortest=1):
    return "".join(generator.choices(string.ascii_letters, k=generator.randint(shortest, 6)))


def affixes(generator):
    separator = generator.choice(["", *"-_. "])
    prefix = generator.choice(["", word(generator) + separator, f"{word(generator)}2_"])
    return prefix, generator.choice(["", separator + word(generator), f"{separator}{word(generator)}4", "_0001"])


def names_of_a_set(generator):
    spelling = generator.choice(["{n}", "{n:04}", "IMG_{n}", "scan ({n})", "{m}-{n}", "{w}", "{w}_{m}"])
    numbers = generator.sample(range(60), generator.randint(3, 30))
    return sorted({spelling.format(n=n, m=n % 3, w=word(generator, 4)) for n in numbers})


def test_renaming_by_any_consistent_affixes_keeps_the_pairs():
    for generator in map(random.Random, range(500)):
        folders = generator.choice([[""], ["a/"], ["", "a/"], ["a/", "train/b/"]])
        places = [(generator.choice(folders), name) for name in names_of_a_set(generator)]
        pictures, partners = (
            [f"{folder}{name.join(ends)}.png" for folder, name in places]
            for ends in (affixes(generator), affixes(generator))
        )
        assert paired(pictures, generator.sample(partners, len(partners))) == dict(zip(pictures, partners, strict=True))


def test_different_pictures_are_never_paired_whatever_is_missing():
    for generator in map(random.Random, range(500)):
        names = names_of_a_set(generator)
        pictures, partners = (
            {f"{name.join(ends)}.png": name for name in generator.sample(names, generator.randint(1, len(names)))}
            for ends in (affixes(generator), affixes(generator))
        )
        assert all(pictures[ours] == partners[theirs] for ours, theirs in paired([*pictures], [*partners]).items())


@pytest.mark.parametrize("swapped", [False, True])
def test_two_ways_are_both_named(swapped):
    sides = [f"{n}_img.png" for n in range(5)], [f"{n}_{role}.png" for n in range(5) for role in ("color", "ids")]
    with pytest.raises(TrainerError, match=r"two ways(?=.*\*_color)(?=.*\*_ids)"):
        match(*sides[:: -1 if swapped else 1])


def test_equal_names_win_and_a_few_further_files_are_no_rival():
    pictures = [f"{n}.png" for n in range(6)]
    assert paired(pictures, [*pictures, *(f"{n}_x.png" for n in range(6))]) == {name: name for name in pictures}
    masks = [f"{n}_mask.png" for n in range(6)]
    assert list(paired(pictures, ["0_mask_1.png", *masks]).values()) == masks


def test_numbers_that_differ_are_not_paired_by_their_order():
    numbers = random.Random(0).sample(range(1000), 40)
    assert not paired([f"a_{n}.png" for n in numbers[:20]], [f"b_{n}.png" for n in numbers[20:]])
    assert not paired([f"a_{n}.png" for n in range(1, 9)], [f"b_{n}.png" for n in range(11, 19)])


@pytest.mark.parametrize("sides", [("ADE_train_{}.jpg", "ADE_val_{}.png"), ("test/{}.jpg", "training/{}_mask.png")])
def test_the_pictures_of_one_split_are_not_paired_with_those_of_another(sides):
    assert not paired(*([side.format(n) for n in range(9)] for side in sides))


@pytest.mark.parametrize("classes", [("cat", "dog"), ("class_1", "class_2")])
@pytest.mark.parametrize("partner", ["{}/{}.png", "{}/{}_mask.png"])
@pytest.mark.parametrize("own_pictures", [1, 2, 6])
def test_the_pictures_of_one_class_are_not_paired_with_the_partners_of_another(classes, partner, own_pictures):
    bare, masked = classes
    pictures = [f"{bare}/{n}.png" for n in range(6)] + [f"{masked}/{n}.png" for n in range(own_pictures)]
    pairs = paired(pictures, [partner.format(masked, n) for n in range(6)])
    assert all(name.startswith(masked) for name in pairs) and (len(pairs) == 6 or own_pictures < 6)


def test_a_stray_file_does_not_make_a_class_of_the_folder_of_masks_or_of_images():
    pictures, masks = ([f"{folder}/{n}.png" for n in range(6)] for folder in ("images", "masks"))
    assert paired([*pictures, "masks/9.png"], [*masks, "images/8_mask.png"]) == dict(zip(pictures, masks, strict=True))
