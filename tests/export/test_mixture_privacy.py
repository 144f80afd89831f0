"""No picture can be seen in an exported mixture. The measure here is PSNR, which the product does not use."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import checkpoint, succeed
from tests.scenes import scene

TRAIN = "train --widths 8,16 --steps 1 --num-samples 0 --sample-steps 1 --held-out 0"
SHARP = 26  # dB


def write_set(folder, singles, bursts, first=0):
    """Bursts are of 12 frames, which differ in brightness and in colour."""
    random = np.random.default_rng(0)
    images = [np.asarray(scene(first + seed, (16, 16))) for seed in range(singles + bursts)]
    frames = [image * random.uniform(0.95, 1.05, 3) for image in images[singles:] for _ in range(12)]
    images = np.stack([*images[:singles], *frames]).clip(0, 255).astype(np.uint8)
    np.save(folder, images)
    return torch.from_numpy(images).permute(0, 3, 1, 2).flatten(1) / 127.5 - 1


def best_psnrs(export, images):
    """Return the highest PSNR of an image against a centre, and against what the basis makes of it."""
    tensors = load_file(f"{export}/model.safetensors")
    mean, basis, centres = (tensors[f"mixture.{name}"] for name in ("mean", "basis", "centres"))
    to_centres = torch.cdist(mean + centres @ basis.T, images).square().min()
    to_basis = (mean + (images - mean) @ basis @ basis.T - images).square().sum(1).min()
    return [float(10 * torch.log10(4 * images.shape[1] / error)) for error in (to_centres, to_basis)]


def test_bursts_and_colour_variants_are_in_no_centre_and_in_no_direction():
    images = write_set("data.npy", singles=110, bursts=8)
    succeed(f"{TRAIN} --data data.npy --out run")
    succeed("export run --out exported")
    assert max(best_psnrs("exported", images)) < SHARP


def test_a_figure_in_several_costumes_is_in_no_centre(monkeypatch):
    """No two of its pictures are twins, since each is half costume, so only their mean shows the figure."""
    random = np.random.default_rng(0)
    images = random.integers(0, 256, (480, 32, 32, 1), dtype=np.uint8)
    figure = random.integers(0, 2, (32, 32, 1), dtype=np.uint8) * 255
    images[-12:] = np.where(random.random((12, 32, 32, 1)) < 0.65, figure, images[-12:])
    np.save("data.npy", images)

    def likeness(out):
        succeed(f"{TRAIN} --data data.npy --out {out}")
        mean, basis, centres = (checkpoint(out)["model"][f"mixture.{name}"] for name in ("mean", "basis", "centres"))
        return np.corrcoef(figure.ravel(), mean + centres @ basis.T)[0, 1:].max()

    screened = likeness("screened")
    monkeypatch.setattr("ddpm_trainer.diffusion.mixture._MOST_VIVID", 100)
    assert screened < 0.7 and likeness("unscreened") > 0.9


def test_frames_of_a_few_pictures_get_no_mixture():
    write_set("data.npy", singles=0, bursts=12)
    succeed(f"{TRAIN} --data data.npy --out run")
    assert checkpoint("run")["settings"]["mixture_clusters"] == 0


@pytest.fixture
def old_run():
    """A run of format version 1, with the burst of its last image as a centre."""
    images = write_set("data.npy", singles=110, bursts=1)
    succeed(f"{TRAIN} --data data.npy --out old")
    shutil.copytree("old", "harmless")
    for out in ("old", "harmless"):
        saved = checkpoint(out)
        del saved["settings"]["mixture_screened"]
        if out == "old":
            weights = saved["model"]
            own = images[-1] - weights["mixture.mean"]
            weights["mixture.basis"][:] = torch.linalg.qr(
                torch.cat([own[:, None], weights["mixture.basis"][:, 1:]], 1)
            ).Q
            weights["mixture.centres"][:] = own @ weights["mixture.basis"]
        torch.save(saved | {"format_version": 1}, f"{out}/model-1.pt")
        Path(out, "config.toml").unlink()
    return images


def test_an_older_run_is_checked_when_it_is_exported_and_so_is_its_fine_tune(old_run, refused):
    write_set("other.npy", singles=20, bursts=0, first=500)
    for base in ("old", "harmless"):
        succeed(f"train --from {base} --data other.npy --steps 1 --num-samples 0 --out {base}-tuned")
    for out in ("old", "old-tuned"):
        assert "mixture holds" in refused(f"export {out} --out no")
    for out in ("harmless", "harmless-tuned"):
        succeed(f"export {out} --out {out}-exported")
    succeed("export old --out allowed --allow-copies")
    assert "Its mixture holds" in Path("allowed/README.md").read_text()
    assert best_psnrs("allowed", old_run)[0] > SHARP

    Path("data.npy").unlink()
    assert "cannot be had" in refused("export harmless-tuned --out no")
    succeed("train --from harmless-exported --data other.npy --steps 1 --num-samples 0 --out cleared")
    succeed("export cleared --out cleared-exported")
