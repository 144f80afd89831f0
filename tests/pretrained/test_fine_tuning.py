import json
import shutil
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file

from ddpm_trainer import load
from ddpm_trainer.core.batch import Condition
from tests.helpers import (
    assert_same_run,
    checkpoint,
    names,
    pixels,
    rows,
    succeed,
    trainer_for,
    write_pictures,
)
from tests.pretrained import pipelines

LORA = "--lora-rank 2 --lora-alpha 8 --lr 0.02"


@pytest.fixture(scope="module")
def stable(tmp_path_factory):
    return pipelines.text_to_image(tmp_path_factory.mktemp("stable"))


@pytest.fixture
def tune(stable):
    for path in write_pictures("captioned", 4).glob("*/*.png"):
        path.with_suffix(".txt").write_text(f"an {path.parent.name} one")
    return f"train --from {stable} --data captioned --batch-size 4 --num-samples 0 --threads 1"


@pytest.mark.parametrize(
    ("first", "second"), [("", ""), ("", "--class-conditional"), ("--class-conditional", "--no-class-conditional")]
)
def test_from_a_run_begins_at_step_0_with_its_weights_and_the_users_rate(tiny, pictures, first, second):
    tiny(f"--out base --steps 9 --objective ddpm --widths 8,16 {first}")
    succeed(f"train --from base --out run --data {pictures} --steps 1 --lr 1e-12 --num-samples 0 {second}")
    assert [(row["step"], row["lr"]) for row in rows("run")] == [(1, 1e-12)]
    inputs = torch.randn(1, 3, 8, 8), torch.tensor([0.3])
    before, after = (
        load(out).predictor(Condition(torch.tensor([0])), drop_condition=torch.tensor([True]))(*inputs)
        for out in ("base", "run")
    )
    torch.testing.assert_close(before, after)


def test_a_requeued_job_goes_on_without_its_source_and_another_source_is_refused(tiny, refused):
    tiny("--out base --steps 2")
    tiny("--out other --steps 3")
    tiny("--from base --out whole --steps 4")
    tiny("--from base --out run --steps 4 --stop-at-step 2")
    assert "base model" in refused("train --from other --out run")
    assert "decides --widths" in refused("train --from base --out new --widths 8,8")
    assert "decides --image-size" in refused(f"train --from base --out new --image-size 16 {LORA}")
    tiny("--from base --out same-size --steps 1 --image-size 8")
    shutil.rmtree("base")
    tiny("--from base --out run --steps 4")
    assert_same_run("whole", "run")


def test_lora_on_a_run_of_ours_exports_merged(tiny):
    tiny("--out base --steps 9")
    tiny(f"--from base --out run --steps 3 {LORA}")
    succeed("export run --out exported")
    tuned = load("run").sample()
    assert not torch.allclose(tuned, load("base").sample(), atol=1e-3)
    shutil.rmtree("base")
    assert torch.equal(load("run").sample(), tuned)
    torch.testing.assert_close(load("exported").sample(), tuned, atol=1e-4, rtol=0)


def test_unconditional_lora_saves_only_adapters_and_loads_in_peft_and_merged(tiny):
    pipelines.unconditional("base")
    tiny(f"--from base --out whole --steps 4 {LORA}")
    for stop in (2, 4):
        tiny(f"--from base --out run --steps 4 {LORA} --stop-at-step {stop}")
    assert_same_run("whole", "run")
    saved = checkpoint("run")
    assert all("lora_" in key for key in (*saved["model"], *saved["ema"].keys() - {"step", "initted"}))
    succeed("export run --format lora --out adapter")
    succeed("export run --format diffusers --out merged")
    inputs, stock = (torch.randn(1, 3, 8, 8), 500), diffusers.DiffusionPipeline.from_pretrained
    tuned = load("run").network(*inputs).sample
    assert not torch.allclose(tuned, stock("base").unet(*inputs).sample, atol=1e-2)
    for unet in (peft.PeftModel.from_pretrained(stock("base").unet, "adapter"), stock("merged").unet):
        torch.testing.assert_close(unet(*inputs).sample, tuned, atol=1e-4, rtol=0)

    model, sampling = load("run"), load("run").spec.sampling
    noisy, level, rows = inputs[0], torch.zeros(1), (Condition(), torch.tensor([False]))
    guided = model.predictor(*rows, sampling)(noisy, level)
    of_base, of_run = (each.predictor(*rows)(noisy, level) for each in (load("base"), model))
    torch.testing.assert_close(guided, of_base + 1.5 * (of_run - of_base))


def test_the_base_is_checked_on_resume_and_may_move(tiny, refused):
    pipelines.unconditional("base")
    tiny(f"--from base --out run --steps 1 {LORA}")
    shutil.move("base", "moved")
    assert "needs its base model" in refused("train --out run")
    pipelines.unconditional("base", seed=1)
    assert "not the one that it was trained on" in refused("train --out run")
    succeed("train --out run --from moved")
    assert load("run").sample(steps=1).shape == (1, 3, 8, 8)


def test_a_config_outranks_what_the_base_suggests_and_a_stacked_adapter_is_not_exported(tiny, refused):
    pipelines.unconditional("base")
    Path("mine.toml").write_text('image_size = 16\nsampler = "heun"')
    tiny("--from base --config mine.toml --out first --steps 1")
    assert (
        load("first").sample(steps=1).shape == (1, 3, 16, 16) and checkpoint("first")["settings"]["sampler"] == "heun"
    )
    tiny(f"--from first --out second --steps 1 {LORA}")
    assert "another fine-tune" in refused("export second --format lora --out adapter")


def test_base_weights_never_change(tune, stable):
    settings = {
        "from_": str(stable),
        "data": "captioned",
        "out": "run",
        "steps": 3,
        "weight_decay": 0.5,
        "num_samples": 0,
    }
    trainer = trainer_for(**settings, lora_rank=2, train_text_encoder=True, mixed_precision="bf16")
    before = {name: each.clone() for name, each in trainer.model.named_parameters()}
    trainer.train()
    for name, each in trainer.model.named_parameters():
        assert torch.equal(each, before[name]) == ("lora_" not in name) and each.dtype == torch.float32


@pytest.mark.parametrize("method", [LORA, "--lr 1e-3"])
def test_text_to_image_exports_draw_in_stock_pipelines_what_we_draw(tune, stable, method):
    succeed(f"{tune} --out run --steps 3 --train-text-encoder {method} --num-samples 4 --sample-steps 2")
    assert pixels("run/sample-1.png").shape == (38, 38, 3) and not any(
        "vae" in key for key in checkpoint("run")["model"]
    )
    succeed("sample run --prompt 'an odd one' --out drawn --count 1 --guidance 3 --sampler ddim --steps 5")
    succeed("export run --format diffusers --out merged")
    stock = [diffusers.DiffusionPipeline.from_pretrained(source) for source in (stable, "merged")]
    if method == LORA:
        succeed("export run --format lora --out adapter")
        stock.append(diffusers.DiffusionPipeline.from_pretrained(stable))
        stock[-1].load_lora_weights("adapter", weight_name="pytorch_lora_weights.safetensors")

    from ddpm_trainer.core.randomness import Purpose, child_keys, normal, root_key

    latents = normal(child_keys(root_key(0, Purpose.SAMPLE), torch.arange(1)), Purpose.NOISE, (4, 8, 8))
    # transformers 4 needs these files, and the level of CLIP that 5 has dropped.
    assert {"vocab.json", "merges.txt"} < set(names("merged/tokenizer"))
    assert all(name.startswith("text_model.") for name in load_file("merged/text_encoder/model.safetensors"))
    errors = []
    for pipeline in stock:
        options = {"timestep_spacing": "trailing", "clip_sample": False, "set_alpha_to_one": True}
        pipeline.scheduler = diffusers.DDIMScheduler.from_config(pipeline.scheduler.config, **options)
        image = pipeline(
            "an odd one", num_inference_steps=5, guidance_scale=3, latents=latents, output_type="np"
        ).images[0]
        errors.append(abs(255 * image - pixels("drawn/sample-000000.png")).max())
    assert errors[0] > 5 and max(errors[1:]) < 0.6


def test_dreambooth_adds_the_weighted_prior_loss_and_resumes(tune):
    write_pictures("kind", 3, first=10)
    flags = f"{tune} --instance-prompt 'a sks dog' --steps 3 {LORA}"
    prior = "--class-data kind --class-prompt 'a dog' --prior-weight 0.5"
    succeed(f"{flags} --out plain")
    for out, stop in (("whole", 3), ("run", 1), ("run", 3)):
        succeed(f"{flags} {prior} --out {out} --stop-at-step {stop}")
    assert_same_run("whole", "run")
    first = rows("run")[0]
    assert first["loss"] == pytest.approx(rows("plain")[0]["loss"] + 0.5 * first["prior_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data {pictures}", "no captions"),
        ("--class-prompt dog", "both --class-data and --class-prompt"),
        ("--image-size 18", "multiple of 4"),
        ("--prediction noise", "decides --prediction (v)"),
        ("--mixture-first", "decides --mixture-first"),
        ("--dropout 0.1", "cannot be added to a diffusers model"),
        ("--lora-rank 2 --lora-targets nothing", "to_out.0"),
    ],
)
def test_what_cannot_be_fine_tuned_is_refused_by_name(tune, refused, pictures, flags, message):
    assert message in refused(f"{tune} {flags.format(pictures=pictures)}")


def test_a_text_model_is_not_sampled_without_a_prompt(stable, refused):
    assert "Give --prompt" in refused(f"sample {stable} --out drawn")


def test_an_unknown_family_is_refused_by_name(refused):
    Path("flux").mkdir()
    Path("flux/model_index.json").write_text(json.dumps({"_class_name": "FluxPipeline"}))
    assert "is a FluxPipeline" in refused("train --from flux")
