from pathlib import Path

import numpy as np
import torch

from benchmarks import fine_tune_cache, fine_tune_memory, made_up_subject, prompt_following
from ddpm_trainer.pretrained.families.stable_diffusion import StableDiffusion
from ddpm_trainer.weights.load import open_model
from tests.benchmarks.output import numbers, table
from tests.pretrained import pipelines


def test_the_cache_benchmark_counts_the_encoders_calls(capsys):
    pipelines.sd_1("base")
    fine_tune_cache.main(["--base", "base", "--vae", "base/vae", "--image-size", "16", "--steps", "2"])
    rows = table(capsys.readouterr().out)
    assert [(row["Autoencoder's calls"], row["Text encoder's calls"]) for row in rows.values()] == [
        ("2", "2"),
        ("0", "0"),
    ]


def test_the_memory_benchmark_has_the_true_sdxl():
    assert fine_tune_memory.true_family("sdxl").pipeline.unet.num_parameters() == 2_567_463_684


def test_the_memory_benchmark_counts_a_step(monkeypatch, capsys):
    family = open_model(str(pipelines.sd_1(Path("base")))).model.backbone.family
    family.pipeline.unet.register_to_config(sample_size=256)
    monkeypatch.setattr(fine_tune_memory, "true_family", lambda name: StableDiffusion(family.pipeline, name))
    fine_tune_memory.main(["--models", "sd-1.5", "--batch-sizes", "1", "--checkpointing", "yes"])
    assert 0 < float(table(capsys.readouterr().out)["sd-1.5 at 512 px"]["Activations"]) < 1


def test_the_subject_is_recognised_only_the_right_way_up():
    picture = made_up_subject.draw_subject((12, 20), np.random.default_rng(0)).reduce(3)
    image = torch.tensor(np.array(picture)).permute(2, 0, 1) / 255
    assert [made_up_subject.shows_subject(each) for each in (image, image.flip(1), 0 * image)] == [True, False, False]


def test_the_subject_benchmark_scores_three_sizes_before_and_after(monkeypatch, capsys):
    monkeypatch.setattr(made_up_subject, "_WIDTH", 8)
    monkeypatch.setattr(made_up_subject, "_SAMPLING", "--steps 1")
    monkeypatch.setattr(prompt_following, "_PICTURES", 8)
    lengths = ["--steps", "2", "--base-steps", "1", "--autoencoder-steps", "1"]
    made_up_subject.main([*lengths, "--processes", "1", "--count", "1"])
    assert numbers(r"at #x#: the subject in 0 of 1", capsys.readouterr().out) == 2 * [[12, 20], [16, 16], [20, 12]]
