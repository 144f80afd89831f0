from pathlib import Path
from typing import get_args

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from ddpm_trainer import load
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.config.sampling import SamplerName
from ddpm_trainer.core.randomness import Purpose
from ddpm_trainer.export.recurrence import recurrence_of
from ddpm_trainer.models.sampling import final_state, plan_samples
from tests.compatibility.loss_network import write_loss_network
from tests.export.test_card import run_snippet
from tests.helpers import ROOT, noise_picture, pixels, succeed, write_pictures

FIXTURES = ROOT / "tests/fixtures/release-1"


def session():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession("exported/model.onnx", options)


def as_pixels(images):
    return (255 * images).round().transpose(0, 2, 3, 1)


@pytest.mark.parametrize("sampler", get_args(SamplerName))
def test_the_table_of_each_sampler_does_what_the_sampler_does(sampler):
    model = load(FIXTURES / "runs/transformer")
    sampling = model.spec.sampling.but(sampler=sampler, sample_steps=5)
    request = plan_samples(model, 1, 0, sampling, ConditionRequest())
    first, *fresh = torch.randn(6, 1, 1, 2, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def denoise(noisy, half_logsnr):
        return (3 * noisy).sin() * half_logsnr.sigmoid()

    recurrence = recurrence_of(model, request)
    noisy, earlier = recurrence.first_scale * first, (0, 0)
    for half_logsnr, *weights, step in recurrence.calls:
        now = (noisy, denoise(noisy, torch.tensor(half_logsnr)))
        noisy, earlier = sum(w * x for w, x in zip(weights, (*now, *earlier, fresh[step]), strict=True)), now
    expected = final_state(model, request, denoise, lambda what, step: first if what is Purpose.NOISE else fresh[step])
    torch.testing.assert_close(noisy, expected, atol=1e-5, rtol=0)


def test_a_guided_stochastic_sampler_with_a_mixture_gives_the_samples_at_any_batch_size():
    data = write_pictures("data", 32)
    model = "--class-conditional --widths 8,16 --depth 1 --mixture-clusters 4 --activation-checkpointing --early-head"
    write_loss_network("resnet")
    model += " --feature-loss 0.5 --loss-network resnet --loss-scale 2 --hidden-classes 2"
    succeed(f"train --data {data} {model} --steps 8 --lr 0.03 --batch-size 8 --num-samples 0 --out run")
    sampling = (
        "--mixture-steps 4 --sampler ddim --eta 0.75 --guidance 2 --internal-guidance 3 --guidance-interval 0.3,0.9 "
        "--restore-colour"
    )
    succeed(f"sample run {sampling} --count 5 --save-noise --out drawn")
    succeed(f"export run {sampling} --format onnx --no-pictures --out exported")

    runtime, given = session(), dict(np.load("drawn/noise.npz"))
    expected = np.stack([pixels(path) for path in sorted(Path("drawn").glob("*.png"))])
    assert [each.name for each in runtime.get_inputs()] == ["noise", "label"]
    for count in (1, 2, 5):
        some = {name: values[:, :count] if name == "step_noise" else values[:count] for name, values in given.items()}
        assert np.abs(as_pixels(runtime.run(None, some)[0]) - expected[:count]).max() <= 1

    del given["step_noise"]
    (own,) = runtime.run(None, given)
    (alone,) = runtime.run(None, {name: values[3:4] for name, values in given.items()})
    assert np.abs(as_pixels(own) - expected).max() > 2 and np.allclose(alone, own[3:4], atol=1e-4)
    assert run_snippet()["images"].shape == (4, 3, 8, 8)
    assert str(ROOT).encode() not in Path("exported/model.onnx").read_bytes()


@pytest.mark.parametrize("condition", ["downscale:2", "mask"])
def test_an_image_to_image_model_gives_what_sample_gives_for_an_input(tiny, condition):
    tiny(f"--out run --condition {condition} --image-size 8 --steps 8 --lr 0.03 --sample-steps 3")
    noise_picture(99, (8, 8) if condition == "mask" else (4, 4)).save("picture.png")
    given = {"input": pixels("picture.png").transpose(2, 0, 1)[None].astype(np.float32) / 255}
    if condition == "mask":
        given["mask"] = np.tri(8, dtype=np.float32)[None, None]
        Image.fromarray(np.uint8(255 * given["mask"][0, 0])).save("mask.png")
    succeed("export run --format onnx --out exported")

    model = load("run")
    noise = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    with pytest.MonkeyPatch.context() as patch:  # there, noise is keyed by the place in the picture
        patch.setattr("ddpm_trainer.models.tiled.normal", lambda *_: noise.flatten(2)[0].T)
        expected = model.sample(1, input="picture.png", mask="mask.png" if condition == "mask" else None)
    (images,) = session().run(None, given | {"noise": noise.numpy()})
    assert np.abs(as_pixels(images) - as_pixels(expected.numpy())).max() <= 2


def test_pixel_art_gets_its_palette(tiny, short_palette):
    tiny("--out run --steps 8 --lr 0.03 --sample-steps 2 --palette 3")
    succeed("sample run --count 3 --save-noise --out drawn")
    succeed("export run --format onnx --no-pictures --out exported")
    images = as_pixels(session().run(None, dict(np.load("drawn/noise.npz")))[0])
    assert np.abs(images - [pixels(path) for path in sorted(Path("drawn").glob("*.png"))]).max() <= 1


def test_a_diffusers_model_is_refused_by_name(refused):
    assert "not a diffusers model" in refused(f"export {FIXTURES}/bases/unconditional --format onnx --out exported")
    assert not Path("exported").exists()
