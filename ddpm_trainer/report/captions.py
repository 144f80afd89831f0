"""Words on pictures."""

import math
from collections.abc import Sequence

from PIL import Image, ImageDraw

_BAND_HEIGHT = 22  # pixels
_FONT_SIZE = 14


def enlarged(picture: Image.Image, least_width: int) -> Image.Image:
    """Return a picture at the least whole multiple of its size that is so wide, with its pixels kept sharp."""
    factor = math.ceil(least_width / picture.width)
    return picture.resize((factor * picture.width, factor * picture.height), Image.Resampling.NEAREST)


def with_captions(picture: Image.Image, captions: Sequence[str]) -> Image.Image:
    """Return an RGB picture under a band with a caption for each of its equal columns."""
    sheet = Image.new("RGB", (picture.width, _BAND_HEIGHT + picture.height), "white")
    with_alpha = picture.convert("RGBA")
    sheet.paste(with_alpha, (0, _BAND_HEIGHT), mask=with_alpha)
    for column, caption in enumerate(captions):
        middle = ((column + 0.5) * picture.width / len(captions), _BAND_HEIGHT / 2)
        ImageDraw.Draw(sheet).text(middle, caption, "black", anchor="mm", font_size=_FONT_SIZE)
    return sheet
