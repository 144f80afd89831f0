"""Training in the latents of a frozen autoencoder."""

import json
import shutil
from pathlib import Path

import diffusers
import pytest
import torch

from benchmarks.synthetic import write_loss_network
from ddpm_trainer import TrainerError, load
from ddpm_trainer.core.images import from_bytes
from tests.helpers import (
    assert_same_run,
    checkpoint,
    pixels,
    succeed,
    train_on_two_processes,
    trainer_for,
)


def autoencoder(folder, kind="kl", seed=0):
    """Write a small autoencoder with random weights and a stride of 2."""
    torch.manual_seed(seed)
    if kind == "kl":
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
        network = diffusers.AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=2, latent_channels=5, **blocks)
    else:
        widths = {"encoder_block_out_channels": [8, 8], "decoder_block_out_channels": [8, 8]}
        network = diffusers.AutoencoderTiny(num_encoder_blocks=[1, 1], num_decoder_blocks=[1, 1], **widths)
    network.save_pretrained(folder)
    return network.eval()


@pytest.mark.parametrize("kind", ["kl", "tiny"])
def test_training_sees_standardised_latents_of_its_images_which_decode_as_in_diffusers(pictures, kind):
    vae = autoencoder("vae", kind)
    trainer = trainer_for(data=str(pictures), recipe="tiny", vae="vae", flip=True, batch_size=40, out="run")
    model, batch = trainer._run.state.model, trainer._run.feed.peek()[0].batch
    assert len(batch.images.unique(dim=0)) > 10  # some are mirrored
    clean = model.codec.encode_batch(batch)
    with torch.no_grad():
        torch.testing.assert_close(
            model.codec.decode(clean),
            vae(batch.images).sample if kind == "kl" else vae.decode(vae.encode(batch.images).latents).sample,
            atol=1e-4,
            rtol=0,
        )

    originals = torch.stack(
        [from_bytes(torch.tensor(pixels(path)).byte()).permute(2, 0, 1) for path in pictures.glob("*/*")]
    )
    std, mean = torch.std_mean(model.codec.encode(originals, batch.keys[:10]), dim=(0, 2, 3), correction=0)
    torch.testing.assert_close(mean, torch.zeros_like(mean), atol=1e-3, rtol=0)
    torch.testing.assert_close(std, torch.full_like(std, 0.5), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "flags",
    [
        "--class-conditional --mixture-clusters 2 --guidance 2",
        "--objective ddpm --network ddpm-unet --widths 8 --held-out 0.3",
        "--objective edm --condition downscale:2 --val-data {pictures}",
    ],
)
def test_a_run_resumes_to_the_bit_without_encoding_again(tiny, pictures, monkeypatch, flags):
    autoencoder("vae")
    job = f"--vae vae --steps 4 --num-samples 2 --sample-steps 2 --flip {flags.format(pictures=pictures)}"
    tiny(f"{job} --out whole")
    monkeypatch.setattr(diffusers.AutoencoderKL, "encode", None)
    tiny(f"{job} --out broken --stop-at-step 2")
    tiny(f"{job} --out broken")
    assert_same_run("whole", "broken")
    assert (pixels("whole/sample-1.png") == pixels("broken/sample-1.png")).all()
    assert {name.partition(".")[0] for name in checkpoint("whole")["model"]} <= {"network", "mixture", "regression"}
    assert not load("whole").spec.sampling.clip_sample


def test_repa_in_latents_takes_its_targets_from_the_pixels_and_stays_out_of_the_model(pictures):
    autoencoder("vae", "tiny")
    network = write_loss_network(Path("resnet"))
    flags = {"data": str(pictures), "recipe": "tiny", "vae": "vae", "repa_loss": 1, "loss_network": str(network)}
    trainer = trainer_for(**flags, out="run", steps=2, num_samples=0)
    batch = trainer._run.feed.peek()[0].batch
    usual, other = trainer.model(batch), trainer.model(batch._replace(images=-batch.images))  # with the same latents
    assert usual["loss"] == other["loss"] and usual["repa_loss"] != other["repa_loss"]
    trainer.train()
    shutil.rmtree(network)
    assert load("run").sample(1, steps=2).shape == (1, 3, 8, 8)


def test_samples_scores_exports_and_fine_tunes_are_in_pixels(tiny, pictures, features):
    autoencoder("vae")
    tiny("--vae vae --steps 2 --sample-steps 2 --out run")
    succeed(f"sample run --out out --count 1 --image {pictures}/odd/1.png")
    assert pixels("out/sample-000000.png").shape == (8, 8, 3)
    succeed(f"evaluate run --count 4 {features}")
    assert json.loads(Path("run/evaluation/scores.json").read_text())["frechet"] > 0
    succeed("export run --out export")
    assert torch.equal(load("export").sample(2), load("run").sample(2))
    succeed(f"train --from run --data {pictures}/odd --steps 1 --lr 1e-12 --num-samples 0 --out tuned")
    torch.testing.assert_close(load("tuned").sample(2), load("run").sample(2), atol=1e-4, rtol=0)


def test_a_latent_model_inpaints_an_input_of_any_size(tiny):
    autoencoder("vae")
    tiny("--vae vae --condition mask --steps 1 --sample-steps 2 --out run")
    photo, mask = torch.randint(256, (3, 13, 21)) / 255, torch.zeros(1, 13, 21)
    mask[:, 3:8, 5:] = 1
    changed = load("run").sample(input=photo, mask=mask)[0] != photo
    assert torch.equal(changed.any(0), mask[0].bool())


def test_the_autoencoder_may_move_but_not_change_or_go(tiny, refused, pictures):
    autoencoder("vae")
    tiny("--vae vae --steps 3 --stop-at-step 1 --out run")
    shutil.copytree("vae", "pipeline/vae")
    shutil.rmtree("vae")
    assert "Cannot load the autoencoder" in refused("train --out run")
    tiny("--vae pipeline --stop-at-step 2 --out run")
    autoencoder("pipeline/vae", seed=1)
    assert "not the autoencoder that this model was trained with" in refused("train --out run")
    with pytest.raises(TrainerError, match="not the autoencoder"):
        load("run")


@pytest.mark.parametrize(
    "flag",
    [
        "--shift 1",
        "--clamp-loss",
        "--clip-sample",
        "--feature-loss 1",
        "--critic-loss 1",
        "--image-size 7",
        "--channels 1",
        "--crops",
    ],
)
def test_what_has_no_meaning_in_latents_is_refused_before_encoding(refused, pictures, monkeypatch, flag):
    autoencoder("vae")
    monkeypatch.setattr(diffusers.AutoencoderKL, "encode", None)
    assert flag.split()[0] in refused(f"train --data {pictures} --vae vae --condition mask --out run {flag}")


def test_the_plan_warns_of_an_encoding_that_outlasts_the_budget_and_a_dry_run_keeps_none(tiny, capsys):
    autoencoder("vae")
    tiny("--vae vae --minutes 0.00001 --dry-run --cache-dir cache --out run")
    assert "Encoding takes about" in capsys.readouterr().err
    assert not Path("cache").exists()


def test_pairs_in_latents_resume_to_the_bit_on_two_processes(pictures):
    autoencoder("vae")
    job = {"recipe": "tiny", "data": str(pictures), "condition": "left", "vae": "vae", "flip": True}
    job |= {"num_samples": 0, "steps": 4, "save_every": 2}
    train_on_two_processes(
        [job | {"out": "whole"}, job | {"out": "broken", "stop_at_step": 2}, job | {"out": "broken"}]
    )
    assert_same_run("whole", "broken")
