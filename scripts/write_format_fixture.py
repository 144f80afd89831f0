"""Write tests/fixtures/format-N: a paused run folder, its images, and the log of the whole run.

Run it once for each new format version. Older fixtures stay as they are.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np

from ddpm_trainer.checkpoints import read_checkpoint, write_checkpoint
from ddpm_trainer.cli.main import main
from ddpm_trainer.config_files import FORMAT_VERSION, write_config

FLAGS = """--widths 8,8 --patch-size 1 --depth 1 --mixture-clusters 1 --batch-size 4 --steps 8 --save-every 4 --lr 1e-3
--flip --shift 1 --num-samples 1"""

if __name__ == "__main__":
    fixture = Path(__file__).parents[1] / f"tests/fixtures/format-{FORMAT_VERSION}"
    fixture.mkdir()
    np.save(fixture / "images.npy", np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8))
    with tempfile.TemporaryDirectory() as out:
        command = ["train", "--data", str(fixture / "images.npy"), "--out", out, *FLAGS.split()]
        main([*command, "--stop-at-step", "4"])
        shutil.copytree(out, fixture / "run", ignore=shutil.ignore_patterns(".*", "report.html"))
        main(command)
        shutil.copy(Path(out) / "metrics.jsonl", fixture)
    checkpoint = read_checkpoint(fixture / "run/model-1.pt")
    checkpoint["settings"]["data"] = "images.npy"  # in place of a path that only this checkout has
    write_checkpoint(fixture / "run/model-1.pt", checkpoint)
    write_config(fixture / "run/config.toml", checkpoint["settings"])
