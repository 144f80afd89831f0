"""Each file holds one picture of four flat quadrants, so a wrong turn, range or background shows in four colours."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import png
import pytest
from PIL import Image, ImageCms

from ddpm_trainer.data.entries import Entry, Unusable
from ddpm_trainer.data.images.decode import our_pillow_rules
from ddpm_trainer.data.images.resize import Target, resize_entry
from tests.helpers import pixels, succeed

pillow_heif.register_heif_opener()

COLOURS = np.array([[[200, 40, 10], [10, 180, 60]], [[40, 20, 210], [120, 120, 120]]], np.uint8)
GREYS = np.array([[15, 80], [170, 240]], np.uint8)
TRANSLUCENT = np.dstack([COLOURS, np.array([[0, 255], [128, 255]], np.uint8)])


def enlarged(quadrants, height=48, width=48):
    return quadrants.repeat(height // 2, 0).repeat(width // 2, 1)


def saved(image, format, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, format, **options)
    return file.getvalue()


def read(content, name="picture", size=(16, 16), channels=3, **options):
    with our_pillow_rules():
        return resize_entry(Entry(name, content), Target(*size, channels, **options)).pixels.astype(int)


def assert_quadrants(image, expected, tolerance=8):
    height, width, _ = image.shape
    seen = image[height // 4 :: height // 2, width // 4 :: width // 2]
    assert np.abs(seen - expected.reshape(2, 2, -1)).max() <= tolerance, seen


@pytest.mark.parametrize(
    "format",
    ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "ICO", "QOI", "TGA", "PCX"],
)
def test_formats(format):
    assert_quadrants(read(saved(enlarged(COLOURS), format), f"x.{format}"), COLOURS)


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("YCbCr", "JPEG")])
def test_colour_modes(mode, format):
    assert_quadrants(read(saved(Image.fromarray(enlarged(COLOURS)).convert(mode), format)), COLOURS)


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (GREYS.astype(np.uint16) * 257, "TIFF"),
        ((GREYS.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (GREYS.astype(np.uint16) * 257, "PPM"),
        (GREYS.astype(np.uint16) * 257, "JPEG2000"),
        (GREYS.astype(np.int32) * 257, "TIFF"),
        (GREYS.astype(np.float32) / 255, "TIFF"),
        (GREYS.astype(np.float32), "TIFF"),
    ],
)
def test_deep_greys_are_scaled(values, format):
    assert_quadrants(read(saved(enlarged(values), format), channels=1), GREYS, tolerance=1)


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize("clear", [None, "alpha", "one value"])
@pytest.mark.parametrize(("planes", "depth"), [(1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (3, 8), (3, 16)])
def test_every_kind_of_png_from_an_independent_encoder(planes, depth, clear, interlace):
    depth = max(depth, 8) if clear == "alpha" else depth
    white = 2**depth - 1
    values = np.random.default_rng(0).integers(0, white + 1, (9, 9, planes + (clear == "alpha")))
    values[0, 0], values[0, 1] = 1, 0  # at 16 bits, these differ in the low byte only
    options = {"alpha": clear == "alpha", "transparent": (1,) * planes if clear == "one value" else None}
    file = io.BytesIO()
    writer = png.Writer(9, 9, greyscale=planes == 1, bitdepth=depth, interlace=interlace, gamma=0.2, **options)
    writer.write(file, values.reshape(9, -1).tolist())
    opacity = {None: 1, "alpha": values[..., -1:] / white, "one value": (values != 1).any(2, keepdims=True)}[clear]
    expected = 255 * (values[..., :planes] / white * opacity + 1 - opacity)
    assert np.abs(read(file.getvalue(), size=(9, 9)) - expected).max() < 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(orientation, format):
    upright = enlarged(COLOURS, 64, 128)
    stored = upright
    if orientation in (3, 4, 7, 8):
        stored = np.flipud(stored)
    if orientation in (2, 3, 6, 7):
        stored = np.fliplr(stored)
    if orientation > 4:
        stored = stored.transpose(1, 0, 2)
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(stored, format, exif=exif.tobytes())
    assert_quadrants(read(content, size=(16, 32), fit="pad"), COLOURS)
    assert resize_entry(Entry("", content), Target(8, 8, 3)).source_size == (64, 128)


def test_a_colour_profile_is_applied():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_for_blue = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    assert_quadrants(read(saved(enlarged(COLOURS), "PNG", icc_profile=red_for_blue)), COLOURS[..., ::-1])


def test_a_broken_colour_profile_is_ignored():
    assert_quadrants(read(saved(enlarged(COLOURS), "PNG", icc_profile=b"broken")), COLOURS)


def test_transparency_is_composited_on_the_background():
    composited = read(saved(enlarged(TRANSLUCENT), "PNG"), background="#000000")
    assert_quadrants(composited, COLOURS * (TRANSLUCENT[..., 3:] / 255))


def test_four_channels_keep_transparency_and_hidden_colours_do_not_bleed():
    kept = read(saved(enlarged(TRANSLUCENT), "PNG"), channels=4)
    assert_quadrants(kept[..., 3:], TRANSLUCENT[..., 3], tolerance=0)
    assert kept[2][kept[2, :, 3] > 20][:, 0].max() < 20


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    content = saved(enlarged(COLOURS), format, save_all=True, append_images=[Image.new("RGB", (48, 48))])
    assert_quadrants(read(content), COLOURS)


def test_resizing_antialiases():
    stripes = np.tile(np.array([0, 255], np.uint8), (320, 160))
    assert np.abs(read(saved(stripes, "PNG")) - 128).max() < 6


def test_resizing_never_squashes():
    wide = np.zeros((32, 64), np.uint8)
    wide[8:24, 24:40] = 255
    cropped, padded = (
        read(saved(wide, "PNG"), channels=1, fit=fit, background="#404040")[..., 0] for fit in ("crop", "pad")
    )
    assert [(cropped > 128).any(axis).sum() for axis in (0, 1)] == [8, 8]
    assert [(padded > 128).any(axis).sum() for axis in (0, 1)] == [4, 4] and (padded[:4] == 64).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF"])
def test_a_cut_file_is_unusable_even_if_another_library_told_pillow_otherwise(format, monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    content = saved(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8), format)
    with pytest.raises(Unusable, match="damaged"):
        read(content[: len(content) * 2 // 3])


def test_too_many_pixels_are_refused_from_the_header():
    content = saved(GREYS, "PNG")
    header = b"IHDR" + struct.pack(">II", 17_000, 17_000) + content[24:29]
    with pytest.raises(Unusable, match="limit of 268,435,456 pixels"):
        read(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])


def test_heic_without_the_extra_names_it(monkeypatch):
    monkeypatch.setattr("ddpm_trainer.data.images.decode._formats", lambda: ["JPEG"])
    with pytest.raises(Unusable, match=r"\.\[heic\]"):
        read(saved(enlarged(COLOURS), "HEIF"))


def test_check_data_reads_any_name_and_accounts_for_every_file(capsys):
    jpeg = saved(enlarged(COLOURS), "JPEG")
    good = [
        "A.JPG",
        "really-a-jpeg.png",
        "no suffix",
        "day 1/\u65e5\u672c [1]*.jpeg",
        "line\nbreak.jpg",
        "caf\udce9.jpg",
    ]
    clutter = [".DS_Store", "._A.JPG", ".ipynb_checkpoints/a.jpg", "__MACOSX/a.jpg", "Thumbs.db", "@eaDir/a.jpg"]
    bad = {"empty.png": b"", "cut.jpg": jpeg[:-60], "page.jpg": b"<html>", "camera.NEF": saved(GREYS, "TIFF")}
    for name, content in (dict.fromkeys(good + clutter, jpeg) | bad | {"notes.md": b"hello"}).items():
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_bytes(content)
    Path("data/day 1/loop").symlink_to("..")
    Path("data/dangling.png").symlink_to("nowhere")
    succeed("check-data data --image-size 16 --channels 3 --dump dump --sheet sheet.png")
    report = capsys.readouterr().out
    assert sorted(str(path.relative_to("dump")) for path in Path("dump").rglob("*.png")) == sorted(
        f"{name}.png" for name in good
    )
    assert_quadrants(pixels("dump/A.JPG.png"), COLOURS)
    assert "6 usable" in report and "48x48: 6" in report and "Skipped: 5" in report and "A.JPG = " in report
    assert all(f"  {name} " in report for name in [*bad, "dangling.png"]) and "notes.md" in report
    assert pixels("sheet.png").shape == (2 * 18, 3 * 18, 3)
