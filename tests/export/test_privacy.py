"""No export holds a picture, a caption, a file's name or a path of the user's."""

import base64
import gzip
import io
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from tests.helpers import ROOT, names, noise_picture, pixels, succeed
from tests.pretrained import pipelines

HOME, DATA, INPUTS, OTHERS, FILE, CAPTION = "homeofjane", "wardphotos", "wardscans", "wardtests", "patient", "elmstreet"
SIDE = 16

_OURS = "--widths 8 --depth 1"
_LORA = "--lora-rank 2 --trigger-word sks"
MODELS = {
    "plain": ("--network ddpm-unet --widths 8 --attention-stages 0", "safetensors onnx diffusers"),
    "class": (f"{_OURS} --class-conditional", "safetensors web"),
    "pairs": (f"{_OURS} --condition-data {INPUTS}", "safetensors web"),
    "colouring": (f"{_OURS} --condition grayscale --no-crops", "safetensors onnx"),
    "latents": (f"{_OURS} --vae sd/vae", "safetensors"),
    "unconditional pipeline": ("--from ddpm --lora-rank 2", "safetensors diffusers lora"),
    "text to image": (f"--from sd {_LORA}", "safetensors diffusers lora kohya"),
    "single file": (f"--from sd.safetensors --base-config sd --vae sd/vae {_LORA}", "safetensors diffusers lora kohya"),
}


@pytest.fixture(autouse=True)
def private_pictures(in_an_empty_folder, monkeypatch):
    """Works in a home folder with captioned pictures, their inputs and others, and returns their pixels."""
    Path(HOME).mkdir()
    monkeypatch.chdir(HOME)
    paths = [Path(folder, "ab"[n % 2], f"{FILE}{n}.png") for folder in (DATA, INPUTS, OTHERS) for n in range(6)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        noise_picture(number, (SIDE, SIDE)).save(path)
        path.with_suffix(".txt").write_text(f"{CAPTION} {'abcdef'[number % 6]}")
    return [pixels(path).astype(np.uint8) for path in paths]


def train(flags):
    if "sd" in flags:
        pipelines.single_file(pipelines.sd_1("sd"), "sd_1", "sd.safetensors")
    if "--from ddpm" in flags:
        pipelines.unconditional("ddpm")
    succeed(
        f"train --data {DATA} --image-size {SIDE} --steps 2 --batch-size 2 --num-samples 4 --sample-steps 2 {flags}"
    )


def shows(image, picture):
    """Whether some part of an image has the picture's brightness, as a copy or a colouring of it does."""
    windows = sliding_window_view(np.asarray(image.convert("L"), float), (SIDE, SIDE))
    return np.abs(windows - np.asarray(Image.fromarray(picture).convert("L"))).mean((2, 3)).min() < 8


def leaks(folder, pictures):
    """Each private thing that is found in an export, with its file."""
    words = [HOME, DATA, INPUTS, OTHERS, FILE, CAPTION, str(Path.cwd().parents[1]), f"{ROOT}{os.sep}", sys.prefix]
    found = set()
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        content = path.read_bytes()
        if path.suffix == ".js":  # a file of a page, which is small enough here to be in one part
            content = gzip.decompress(base64.b64decode(content.split(b'"')[1]))
        images = [Image.open(io.BytesIO(content[match.start() :])) for match in re.finditer(b"\x89PNG\r\n", content)]
        content += ascii([path.relative_to(folder), *(image.text for image in images)]).encode()
        found |= {(word, path.name) for word in words if word.encode() in content}
        for picture in pictures:
            layouts = (picture, picture.transpose(2, 0, 1))
            forms = [form.tobytes() for each in layouts for form in (each, each.astype(np.float32) / 255)]
            if any(form in content for form in forms) or any(shows(image, picture) for image in images):
                found.add(("a picture", path.name))
    return found


@pytest.mark.parametrize("model", MODELS)
def test_no_format_holds_anything_private(model, private_pictures, features):
    flags, formats = MODELS[model]
    train(flags)
    run = f"results/{DATA}"
    if model == "plain":
        succeed(f"evaluate {run} --count 4 --reference {OTHERS} {features}")
    for kind in formats.split():
        succeed(f"export {run} --format {kind} --out {kind}")
    succeed(f"export safetensors --out {DATA}-once --no-pictures")
    succeed(f"export {DATA}-once --out twice --no-pictures")
    found = {folder: leaks(folder, private_pictures) for folder in (*formats.split(), "twice")}
    assert found == {folder: set() for folder in found}


def test_real_pictures_are_shown_when_they_are_asked_for(private_pictures):
    train(f"{MODELS['pairs'][0]} --out run")
    succeed("export run --out plain")
    succeed("export run --out shown --pictures")
    assert names("plain") == ["README.md", "model.safetensors"]
    assert leaks("shown", private_pictures) == {("a picture", "samples.png")}


def test_samples_of_the_datas_captions_are_shown_only_when_they_are_asked_for():
    train(f"--from sd {_LORA} --out run")
    succeed("export run --out plain")
    succeed("export run --out shown --pictures")
    succeed("sample run --prompt sks --count 4 --grid --out drawn")
    assert np.abs(pixels("plain/samples.png") - pixels("drawn/grid.png")).max() <= 1
    assert np.array_equal(pixels("shown/samples.png"), pixels("run/sample-1.png"))
    assert "prompt='sks'" in Path("plain/README.md").read_text()


def test_typed_prompts_go_into_the_export_and_into_a_run_from_its_config():
    train(f"--from sd {_LORA} --preview-prompts 'sks at sea' --out run")
    succeed(f"train --config run/config.toml --data {OTHERS} --out other")
    succeed("export other --out exported")
    assert "prompt='sks at sea'" in Path("exported/README.md").read_text()
    assert np.array_equal(pixels("exported/samples.png"), pixels("other/sample-1.png"))


def test_a_config_does_not_carry_captions_to_other_data():
    train(f"--from sd {_LORA} --out run")
    for path in Path(OTHERS).rglob("*.txt"):
        path.write_text("a boat")
    succeed(f"train --config run/config.toml --data {OTHERS} --out other")
    config = Path("other/config.toml").read_text()
    assert "sks, a boat" in config and CAPTION not in config


@pytest.mark.parametrize("source", ["runs/sdxl", "export-sdxl"])
def test_the_captions_of_release_2_stay_out_of_a_new_export(source, monkeypatch):
    out = Path("exported").absolute()
    monkeypatch.chdir(ROOT / "tests/fixtures/release-2")
    succeed(f"export {source} --out {out} --no-pictures")
    content = b"".join(path.read_bytes() for path in out.iterdir())
    assert b"sks" in content and b"wide" not in content and b"bases/" not in content
