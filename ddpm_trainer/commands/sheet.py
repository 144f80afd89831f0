"""`ddpm-trainer sheet`: chosen pictures in one sprite sheet, with an index that game engines read."""

import json
import math
from functools import partial
from pathlib import Path

from PIL import Image

from ddpm_trainer.config.commands import OverwriteOptions, SheetOptions
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.core.console import say
from ddpm_trainer.core.images import picture_of
from ddpm_trainer.core.outputs import refuse_to_replace, write_output
from ddpm_trainer.data.images.decode import MOST_PIXELS
from ddpm_trainer.data.images.picture import read_whole
from ddpm_trainer.errors import TrainerError


def write_sheet(flags: Layer) -> None:
    """Write the sheet, and beside it the index, in the "JSON hash" layout of TexturePacker and Aseprite."""
    options, overwrite = flags.section(SheetOptions), flags.section(OverwriteOptions).overwrite
    out, files = Path(options.out), _files_of(options)
    if out.suffix.lower() != ".png":
        raise TrainerError(f"--out names the sheet, which is a .png file, and not {out}.")
    index = out.with_suffix(".json")
    refuse_to_replace([out, index], overwrite=overwrite, inputs=files)

    columns = min(options.columns or math.ceil(math.sqrt(len(files))), len(files))
    rows = math.ceil(len(files) / columns)
    pictures, width, height = [], 0, 0
    for file in files:
        pictures.append(picture := picture_of(read_whole(file)))
        width, height = max(width, options.scale * picture.width), max(height, options.scale * picture.height)
        if columns * width * rows * height > MOST_PIXELS:
            raise TrainerError(f"With {file}, the sheet would be over the limit of {MOST_PIXELS:,} pixels.")

    sheet, frames = Image.new("RGBA", (columns * width, rows * height)), {}
    for place, (name, picture) in enumerate(zip(_names_of(files), pictures, strict=True)):
        x, y = place % columns * width, place // columns * height
        w, h = (options.scale * side for side in picture.size)
        sheet.paste(picture.resize((w, h), Image.Resampling.NEAREST), (x, y))
        frames[name] = {
            "frame": {"x": x, "y": y, "w": w, "h": h},
            "rotated": False,
            "trimmed": False,
            "spriteSourceSize": {"x": 0, "y": 0, "w": w, "h": h},
            "sourceSize": {"w": w, "h": h},
        }
    meta = {"image": out.name, "format": "RGBA8888", "size": {"w": sheet.width, "h": sheet.height}, "scale": "1"}
    content = json.dumps({"frames": frames, "meta": meta}, indent=1).encode()
    write_output(out, partial(sheet.save, format="PNG"), overwrite=overwrite)
    write_output(index, lambda file: file.write(content), overwrite=overwrite)
    say(f"Wrote {len(files)} picture(s) to {out} in cells of {width}x{height}, and their index to {index}")


def _files_of(options: SheetOptions) -> list[Path]:
    """Return the files that are named, and the samples of each folder: all of them, or those of --pick."""
    files: list[Path] = []
    for path in map(Path, options.pictures):
        if not path.is_dir():
            if options.pick:
                raise TrainerError(f"--pick chooses among the samples of a folder, and {path} is none.")
            files.append(path)
            continue
        numbered = {int(digits): file for file in path.rglob("sample-*.png") if (digits := file.stem[7:]).isdecimal()}
        if missing := [number for number in options.pick if number not in numbered]:
            raise TrainerError(f"{path} has no sample number {missing[0]}.")
        if not numbered:
            raise TrainerError(f"{path} has no samples. For other pictures, name the files, as in {path / '*.png'}.")
        files += [numbered[number] for number in options.pick or sorted(numbered)]
    return files


def _names_of(files: list[Path]) -> list[str]:
    """Return the files' names, with their places in the sheet if some are alike."""
    names = [file.name for file in files]
    return names if len(set(names)) == len(names) else [f"{place}-{name}" for place, name in enumerate(names)]
