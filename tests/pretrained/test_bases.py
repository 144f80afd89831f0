"""Bases as people have them."""

import json
import re
import shutil
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from ddpm_trainer import load
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.weights.load import open_base
from tests.helpers import assert_same_run, checkpoint, succeed
from tests.pretrained import pipelines, stock
from tests.pretrained.pipelines import put_in_the_hubs_cache


@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_a_single_file_has_the_weights_of_its_pipeline(bases, family):
    pipelines.single_file(bases[family], family, "base.safetensors")
    configs = shutil.copytree(bases[family], "configs", ignore=shutil.ignore_patterns("*.safetensors"))
    of_file, of_folder = open_base("base.safetensors", configs).spec, open_base(str(bases[family])).spec
    assert (of_file.base_fingerprint, of_file.base_schedule) == (of_folder.base_fingerprint, of_folder.base_schedule)


def test_a_half_precision_file_finds_its_configs_on_the_hub_and_trains_resumes_and_samples(bases, quick):
    put_in_the_hubs_cache(bases["sd_1"], "stable-diffusion-v1-5/stable-diffusion-v1-5", "c" * 40)
    pipelines.single_file(bases["sd_1"], "sd_1", "base.safetensors", torch.float16)
    assert stock.difference(stock.ours(load("base.safetensors")), stock.ours(load(bases["sd_1"]))) < 0.02
    for out, stop in (("whole", 2), ("run", 1), ("run", 2)):
        succeed(f"train --from base.safetensors {quick} --lora-rank 2 --out {out} --stop-at-step {stop}")
    assert_same_run("whole", "run")
    assert {tensor.dtype for tensor in checkpoint("run")["model"].values()} == {torch.float32}


def test_a_file_that_marks_itself_as_predicting_v_is_believed(bases):
    pipelines.single_file(bases["sdxl"], "sdxl", "v.safetensors", v_pred=torch.zeros(0), ztsnr=torch.zeros(0))
    model = open_base("v.safetensors", str(bases["sdxl"])).model
    assert model.spec.objective.prediction == "v" and model.objective.alpha_bar[-1] == 0


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["model.diffusion_model.double_blocks.0.weight"], "is a Flux model"),
        (["conditioner.embedders.0.model.ln_final.weight"], "is SDXL's refiner"),
        (["lora_unet_conv_in.lora_down.weight"], "--from BASE --from-lora FILE"),
        (["cond_stage_model.transformer.x", "model.diffusion_model.input_blocks.0.0.weight"], "9 input channels"),
        (["weight"], "of no known layout"),
    ],
)
def test_a_file_of_another_layout_is_refused_by_name(refused, names, message):
    save_file({name: torch.zeros(1, 9) for name in names}, "other.safetensors")
    assert message in refused("train --from other.safetensors")


def test_a_file_that_is_ambiguous_incomplete_or_a_pickle_is_refused(bases, refused):
    pipelines.single_file(bases["sd_2"], "sd_2", "two.safetensors")
    assert "Give --base-config" in refused("train --from two.safetensors")
    tensors = load_file("two.safetensors")
    save_file({name: each for name, each in tensors.items() if "ln_final" not in name}, "part.safetensors")
    Path("cut.safetensors").write_bytes(Path("two.safetensors").read_bytes()[:-100])
    Path("old.ckpt").touch()
    assert "Cannot read" in refused("train --from cut.safetensors")
    assert "is a pickle" in refused("train --from old.ckpt")
    with pytest.raises(TrainerError, match=r"lacks 2 tensor.* of the text_encoder"):
        open_base("part.safetensors", str(bases["sd_2"]))
    with pytest.raises(TrainerError, match="with the configs of"):
        open_base("two.safetensors", str(bases["sdxl"]))


def test_a_repository_with_only_fp16_weights_loads(bases):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(bases["sdxl"], dtype=torch.float16)
    pipeline.save_pretrained("half", variant="fp16")
    reference = diffusers.DiffusionPipeline.from_pretrained("half", variant="fp16", dtype=torch.float32)
    assert stock.difference(stock.ours(load("half")), stock.theirs(reference)) < stock.ROUNDING


def test_a_run_keeps_its_commit_when_the_hub_moves_on(tiny):
    first, second = "a" * 40, "b" * 40
    put_in_the_hubs_cache(pipelines.unconditional("first"), "someone/moving", first)
    tiny("--from someone/moving --out run --steps 2 --stop-at-step 1")
    put_in_the_hubs_cache(pipelines.unconditional("second", seed=1), "someone/moving", second)
    tiny("--from someone/moving --out run --steps 2")
    tiny(f"--from someone/moving@{first} --out pinned --steps 2")
    assert_same_run("run", "pinned")
    assert checkpoint("run")["settings"]["base"] == f"someone/moving@{first}"
    assert open_base("someone/moving@main").spec.base == f"someone/moving@{second}"


def test_a_changed_noise_schedule_is_not_resumed_on(tiny, refused):
    pipelines.unconditional("base")
    tiny("--from base --out run --steps 2 --stop-at-step 1")
    config = Path("base/scheduler/scheduler_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"beta_end": 0.03}))
    assert "noise schedule" in refused("train --out run")
    shutil.move("base", "moved")
    assert "noise schedule" in refused("train --out run --from moved")


@pytest.mark.parametrize(
    ("marks", "flags"), [(["v_pred", "ztsnr"], ""), ([], "--prediction v --zero-terminal-snr")], ids=["marks", "flags"]
)
def test_v_and_zero_terminal_snr_reach_the_plan_the_run_and_the_card(bases, quick, capsys, marks, flags):
    pipelines.single_file(bases["sd_1"], "sd_1", "v.safetensors", **{mark: torch.zeros(0) for mark in marks})
    Path("configs").symlink_to(bases["sd_1"])
    succeed(
        f"train --from v.safetensors --base-config configs {quick} --lora-rank 1 --out run {flags} --stop-at-step 1"
    )
    assert "predicts v, with zero terminal SNR" in capsys.readouterr().out
    succeed("train --out run")
    succeed("export run --format lora --out adapter --no-pictures")
    made, snippet = {}, re.search(r"```python\n(.*?)image =", Path("adapter/README.md").read_text(), re.DOTALL)[1]
    exec(snippet.replace('"."', '"adapter"'), made)
    model, scheduler = load("run"), made["pipeline"].scheduler
    assert model.objective.alpha_bar[-1] == scheduler.alphas_cumprod[-1] == 0
    assert stock.difference(stock.theirs(made["pipeline"]), stock.ours(model)) < stock.ROUNDING


def rewritten(path, change):
    save_file({name: each.contiguous() for name, each in change(load_file(path)).items()}, "changed.safetensors")
    return "changed.safetensors"


def test_files_that_other_tools_take_are_taken(bases):
    def fingerprint(path, family):
        return open_base(str(path), str(bases[family])).spec.base_fingerprint

    def with_older_names(tensors):
        stray = {"lora_unet_conv_in.alpha": torch.ones(1)}
        return {name.replace("transformer.text_model.", "transformer."): each for name, each in tensors.items()} | stray

    def with_a_linear_projection(tensors):
        name = "conditioner.embedders.1.model.text_projection"
        return {f"{name}.weight": tensors.pop(name).T} | tensors

    for family, change in (("sd_1", with_older_names), ("sdxl", with_a_linear_projection)):
        usual = pipelines.single_file(bases[family], family, f"{family}.safetensors")
        assert fingerprint(rewritten(usual, change), family) == fingerprint(usual, family)


def test_half_precision_stays_so_beside_an_autoencoder_in_fp32_and_under_plain_names(bases):
    path = pipelines.single_file(bases["sd_1"], "sd_1", "base.safetensors")
    mixed = rewritten(
        path, lambda all_: {key: each if "first_stage" in key else each.half() for key, each in all_.items()}
    )
    diffusers.DiffusionPipeline.from_pretrained(bases["sd_1"], dtype=torch.float16).save_pretrained("half")
    for base in (open_base(mixed, str(bases["sd_1"])), open_base("half")):
        pipeline = base.model.backbone.family.pipeline
        assert (pipeline.unet.dtype, pipeline.text_encoder.dtype, pipeline.vae.dtype) == (torch.half,) * 2 + (
            torch.float,
        )


def test_a_file_without_an_autoencoder_takes_a_vae_and_other_gaps_are_named(bases, quick, refused):
    path = pipelines.single_file(bases["sd_1"], "sd_1", "base.safetensors")
    command = f"train --from changed.safetensors --base-config {bases['sd_1']} {quick} --lora-rank 1 --lr 1e-12"
    rewritten(path, lambda tensors: tensors | {"edm_vpred.sigma_max": torch.ones(1)})
    assert "EDM's noise levels" in refused(command)
    rewritten(path, lambda tensors: {name: each for name, each in tensors.items() if "attn1.to_q" not in name})
    assert "lacks some of the tensors" in refused(command)
    rewritten(path, lambda tensors: {name: each for name, each in tensors.items() if "first_stage" not in name})
    assert "has no autoencoder" in refused(command)
    succeed(f"{command} --vae {bases['sd_1']} --out run")
    assert stock.difference(stock.ours(load("run")), stock.ours(load(bases["sd_1"]))) < stock.ROUNDING
