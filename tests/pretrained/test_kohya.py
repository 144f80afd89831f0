import re
from pathlib import Path

import diffusers
import peft
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ddpm_trainer import load
from ddpm_trainer.core.batch import Condition
from tests.helpers import assert_same_run, checkpoint, succeed
from tests.pretrained import pipelines, stock

LORA = "--lora-rank 2 --lora-alpha 8 --lr 0.02 --train-text-encoder --trigger-word zyx"
EVERY_KIND_OF_LAYER = "to_q,to_out.0,proj_in,proj,conv1,conv2,conv_shortcut,time_emb_proj,conv,v_proj,out_proj,fc1"
FILE = "exported/lora.safetensors"

# As files that kohya's scripts have written name them.
NAMES = {
    "sd_1": [
        "lora_unet_down_blocks_0_attentions_0_transformer_blocks_0_attn1_to_q",
        "lora_te_text_model_encoder_layers_0_self_attn_v_proj",
    ],
    "sd_2": ["lora_unet_mid_block_attentions_0_proj_in", "lora_te_text_model_encoder_layers_0_mlp_fc1"],
    "sdxl": [
        "lora_unet_middle_block_1_transformer_blocks_0_attn2_to_out_0",
        "lora_unet_output_blocks_0_0_in_layers_2",
        "lora_te1_text_model_encoder_layers_0_self_attn_out_proj",
        "lora_te2_text_model_encoder_layers_1_mlp_fc1",
    ],
}


@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_the_file_gives_our_picture_in_the_stock_pipeline_and_in_a_run_that_continues_it(bases, quick, family):
    succeed(f"train --from {bases[family]} {quick} --out run {LORA} --lora-targets {EVERY_KIND_OF_LAYER}")
    succeed("export run --format kohya --out exported --no-pictures")
    pipeline, ours = diffusers.DiffusionPipeline.from_pretrained(bases[family]), stock.ours(load("run"))
    assert stock.difference(stock.theirs(pipeline), ours) > 0.05
    pipeline.load_lora_weights("exported", weight_name="lora.safetensors")
    assert stock.difference(stock.theirs(pipeline), ours) < stock.ROUNDING

    with safe_open(FILE, "pt") as file:
        assert [file.get_tensor(f"{name}.alpha") for name in NAMES[family]] == [8] * len(NAMES[family])
        said = [file.metadata()[key] for key in ("ss_network_dim", "ss_network_alpha", "modelspec.trigger_phrase")]
    assert said == ["2", "8.0", "zyx"]

    succeed(f"train --from {bases[family]} --from-lora {FILE} {quick} --steps 1 --out next --lr 1e-12")
    assert stock.difference(stock.ours(load("next")), ours) < stock.ROUNDING


def adapter(name, rank, inputs=16, alpha=None):
    tensors = {"lora_down.weight": torch.randn(rank, inputs), "lora_up.weight": torch.randn(16, rank) / 4}
    tensors |= {} if alpha is None else {"alpha": torch.tensor(alpha)}
    return {
        f"lora_unet_mid_block_attentions_0_transformer_blocks_0_{name}.{key}": each.half()
        for key, each in tensors.items()
    }


def test_another_trainers_file_with_mixed_ranks_is_continued_and_then_no_longer_needed(bases, quick):
    torch.manual_seed(0)
    save_file(adapter("attn1_to_v", 4, alpha=1.0) | adapter("attn2_to_v", 2, alpha=6.0), "theirs.safetensors")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(bases["sd_1"])
    for name, tensors, scale in (("attn1", 4, 1 / 4), ("attn2", 2, 6 / 2)):
        down, up = (
            each.float() for key, each in sorted(load_file("theirs.safetensors").items()) if name in key and each.ndim
        )
        assert len(down) == tensors
        pipeline.unet.get_submodule(f"mid_block.attentions.0.transformer_blocks.0.{name}.to_v").weight.data += (
            scale * up @ down
        )

    command = f"train --from {bases['sd_1']} --from-lora theirs.safetensors {quick} --lr 1e-9 --train-text-encoder"
    succeed(f"{command} --out whole")
    succeed(f"{command} --out run --stop-at-step 1")
    Path("theirs.safetensors").unlink()
    succeed(f"{command} --out run")
    assert_same_run("whole", "run")
    assert checkpoint("run")["settings"]["lora_rank"] == 4
    assert stock.difference(stock.ours(load("run")), stock.ours(load(bases["sd_1"]))) > 0.01
    assert stock.difference(stock.ours(load("run")), stock.theirs(pipeline)) < stock.ROUNDING


@pytest.mark.parametrize(
    ("tensors", "flags", "message"),
    [
        (adapter("attn2_to_k", 2, inputs=768), "", "for another kind of base"),
        (adapter("attn3_to_k", 2), "", "for another kind of base"),
        (adapter("attn2_to_k", 2) | {"lora_unet_conv_in.dora_scale": torch.ones(1)}, "", "DoRA and LyCORIS"),
        ({"unet.to_q.lora_A.weight": torch.ones(1)}, "", "only a part of the adapter"),
        ({"lora_unet_conv_in.lokr_w1": torch.ones(1)}, "", "not a LoRA in kohya's format"),
        (adapter("attn2_to_k", 4), "--lora-rank 2", "has rank 4"),
    ],
)
def test_a_file_that_cannot_be_continued_whole_is_refused(bases, refused, tensors, flags, message):
    save_file(tensors, "theirs.safetensors")
    assert message in refused(f"train --from {bases['sd_1']} --from-lora theirs.safetensors {flags}")


@pytest.mark.parametrize(("kind", "vae"), [("kohya", "other.safetensors"), ("lora", "other")])
def test_the_cards_snippet_loads_a_single_file_with_another_autoencoder_and_gives_our_picture(bases, quick, kind, vae):
    pipelines.single_file(bases["sdxl"], "sdxl", "base.safetensors", v_pred=torch.zeros(0))
    Path("configs").symlink_to(bases["sdxl"])
    other = pipelines.autoencoder(scaling_factor=0.13025)
    other.save_pretrained("other/vae")
    save_file({name: each.contiguous() for name, each in pipelines.ldm_autoencoder(other).items()}, "other.safetensors")
    succeed(f"train --from base.safetensors --base-config configs --vae {vae} {quick} --out run {LORA}")
    succeed(f"export run --format {kind} --out exported --no-pictures")
    card = Path("exported/README.md").read_text()
    assert "zyx" in card and str(Path.cwd()) not in card
    snippet = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace('"."', '"exported"')
    made = {}
    exec(snippet.replace("height=", "num_inference_steps=1, height="), made)
    assert made["image"].size == (16, 16)
    assert stock.difference(stock.theirs(made["pipeline"]), stock.ours(load("run"))) < stock.ROUNDING


def test_a_lora_in_diffusers_format_is_continued_with_the_alpha_of_its_metadata(bases, quick):
    torch.manual_seed(0)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(bases["sd_1"])
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_v", "to_out.0"], init_lora_weights=False)
    config.alpha_pattern = {"attn2.to_v": 1}
    pipeline.unet.add_adapter(config)
    layers = peft.get_peft_model_state_dict(pipeline.unet)
    pipeline.save_lora_weights("theirs", layers, unet_lora_adapter_metadata=config.to_dict())
    succeed(f"train --from {bases['sd_1']} --from-lora theirs {quick} --steps 1 --lr 1e-12 --out run")
    assert stock.difference(stock.ours(load("run")), stock.theirs(pipeline)) < stock.ROUNDING


def test_a_clip_skip_reads_the_layer_that_diffusers_does_and_goes_with_the_lora(quick, bases, refused):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(pipelines.text_to_image("base", text_layers=3))
    succeed(f"train --from base {quick} --lora-rank 1 --lr 1e-12 --clip-skip 2 --train-text-encoder --out run")
    saved = checkpoint("run")
    assert len(saved["opt"]["state"]) == len(saved["model"])  # the last layer, which has no gradient, does not train
    for kind in ("kohya", "lora"):
        succeed(f"export run --format {kind} --out {kind} --no-pictures")
    assert "clip_skip=1)" in Path("lora/README.md").read_text()
    names = load_file("lora/pytorch_lora_weights.safetensors")  # as transformers 4 has them, and 5 reads them
    assert "text_encoder.text_model.encoder.layers.1.self_attn.q_proj.lora_A.weight" in names

    succeed(f"train --from base --from-lora kohya {quick} --lr 1e-12 --out next")
    ours = load("next").conditioner.encode(Condition(captions=["a cat"]), torch.tensor([False])).text_embeddings
    states = pipeline.text_encoder(
        **pipeline.tokenizer("a cat", padding="max_length", return_tensors="pt", return_attention_mask=False),
        output_hidden_states=True,
    ).hidden_states
    torch.testing.assert_close(ours, pipeline.text_encoder.final_layer_norm(states[-2]))
    assert "has 3 layer(s)" in refused(f"train --from base {quick} --clip-skip 4")
    assert "leave --clip-skip out" in refused(f"train --from {bases['sdxl']} {quick} --clip-skip 2")
