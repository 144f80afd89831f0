from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from ddpm_trainer import load
from ddpm_trainer.core.batch import ANY_CLASS, Condition
from ddpm_trainer.models.conditioning import HiddenClasses
from tests.compatibility.loss_network import write_loss_network
from tests.helpers import assert_same_run, checkpoint, pixels, succeed


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Red and blue noise. The class "mixed" has three red pictures to each blue one."""
    folder, random = tmp_path_factory.mktemp("kinds"), np.random.default_rng(0)
    for number, (name, channel) in enumerate([("mixed", 0)] * 12 + [("mixed", 2)] * 4 + [("blue", 2)] * 16):
        image = random.integers(0, 60, (16, 16, 3), np.uint8)
        image[..., channel] += 190
        (folder / "data" / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / "data" / name / f"{number}.png")
    write_loss_network(folder / "resnet")
    return (
        f"train --recipe tiny --data {folder}/data --class-conditional --num-samples 0 --batch-size 4 --steps 4 "
        f"--feature-loss 0.5 --loss-network {folder}/resnet --hidden-classes 2 "
        "--mixture-clusters 4 --mixture-first --mixture-steps 2 --sample-steps 2 --guidance 1.5"
    )


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    succeed(f"{job} --out {out}")
    return out


def test_each_is_drawn_as_often_as_it_occurs_in_the_class():
    classes = HiddenClasses(3, classes=2)
    classes.set_shares(torch.tensor([0] * 300 + [1] * 100), torch.tensor([0] * 240 + [1] * 60 + [2] * 100))
    noise = torch.randn(4000, 1, 2, 2, generator=torch.Generator().manual_seed(0))
    for class_id, shares in {0: [0.8, 0.2, 0.0], 1: [0.0, 0.0, 1.0], ANY_CLASS: [0.6, 0.15, 0.25]}.items():
        drawn = classes.drawn(noise, torch.full([4000], class_id))
        assert drawn.mean(0).tolist() == pytest.approx(shares, abs=0.025) and drawn.amax(1).median() > 0.99


def test_the_kinds_are_found_without_labels_and_lead_the_first_guess(run):
    model = load(run)
    noise = torch.randn(400, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    for class_id, share_of_red in enumerate([0.0, 0.75]):
        condition = model.conditioner.completed(Condition(class_ids=torch.full([400], class_id)), noise)
        guess = model.backbone.closed_form_at(-20.0)(
            noise, torch.full([400], -20.0), condition._replace(class_ids=None)
        )
        redness = (guess[:, 0] - guess[:, 2]).mean((1, 2))
        assert redness.abs().median() > 0.8 and (redness > 0).float().mean() == pytest.approx(share_of_red, abs=0.08)


def test_they_train_resume_to_the_bit_and_are_left_behind_by_a_fine_tune(job, run):
    succeed(f"{job} --out again --stop-at-step 2")
    before = checkpoint(next(Path("again").glob("*.pt")))["model"]["network.embedding.hidden_classes.weight"]
    succeed(f"{job} --out again")
    assert_same_run(run, "again")
    assert (checkpoint(run)["model"]["network.embedding.hidden_classes.weight"] != before).any(0).all()
    succeed(f"{job.partition(' --feature-loss')[0]} --from {run} --out tuned")
    tuned = checkpoint("tuned")
    assert tuned["settings"]["guidance"] == 1 and not [name for name in tuned["model"] if "hidden" in name]


def test_a_guide_may_have_other_hidden_classes(job, run):
    succeed(f"{job} --hidden-classes 3 --steps 1 --out other")
    for name, flags in (("plain", ""), ("guided", "--guide other")):
        succeed(f"sample {run} --count 1 {flags} --out {name}")
    assert (pixels("plain/sample-000000.png") != pixels("guided/sample-000000.png")).any()


def test_an_export_draws_them_too_and_has_no_centres(run):
    import onnxruntime

    succeed(f"sample {run} --count 6 --guidance 1 --save-noise --out drawn")
    succeed(f"export {run} --format onnx --guidance 1 --no-pictures --allow-copies --out portable")
    (images,) = onnxruntime.InferenceSession("portable/model.onnx").run(None, dict(np.load("drawn/noise.npz")))
    drawn = np.stack([pixels(path) for path in sorted(Path("drawn").glob("*.png"))])
    assert np.abs(255 * images.transpose(0, 2, 3, 1) - drawn).max() < 1
    succeed(f"export {run} --no-pictures --allow-copies --out weights")
    assert "hidden_centres.weight" in checkpoint(run)["model"].keys() - load_file("weights/model.safetensors").keys()


def test_guidance_of_a_given_picture_is_not_held_to_their_interval(job):
    succeed(f"{job} --guidance-interval 0.9,1 --lr 0.03 --out run")
    Image.new("RGB", (16, 16), "grey").save("grey.png")
    for out, flag in (("plain", ""), ("guided", "--guidance 8")):
        succeed(f"sample run --image grey.png --class blue --count 1 {flag} --out {out}")
    plain, guided = (pixels(next(Path(out).rglob("*.png"))) for out in ("plain", "guided"))
    assert np.abs(plain - guided).max() > 2
