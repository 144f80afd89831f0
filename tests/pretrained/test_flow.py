"""Each family of flow transformers against its stock pipeline, and against diffusers' DreamBooth examples."""

import inspect
import re
import weakref
from dataclasses import replace
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ddpm_trainer import load
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.core.randomness import Purpose, child_keys, normal, normal_quantile, root_key, uniforms
from ddpm_trainer.models.backbones import NoisyImages
from ddpm_trainer.models.sampling import plan_samples, sample_all
from ddpm_trainer.weights.load import open_base
from tests.helpers import assert_same_run, checkpoint, column, names, pixels, succeed, trainer_for
from tests.pretrained import flow_pipelines
from tests.pretrained.pipelines import put_in_the_hubs_cache
from tests.pretrained.stock import GUIDANCE, PROMPT, ROUNDING, STEPS, difference

every_family = pytest.mark.parametrize("family", flow_pipelines.FAMILIES)

GUIDED = {
    "flux2_klein": {"guidance_scale": GUIDANCE},
    "z_image": {"guidance_scale": GUIDANCE - 1},
    "qwen_image": {"true_cfg_scale": GUIDANCE, "negative_prompt": ""},
    "sana": {"guidance_scale": GUIDANCE, "use_resolution_binning": False},
}
NOISE = {"flux2_klein": (8, 4), "z_image": (4, 2), "qwen_image": (8, 4), "sana": (4, 2)}
"""The channels and the stride of our latents."""

# The layers that ComfyUI's loader maps from diffusers' names, by comfy/lora.py and comfy/utils.py. It has no Sana.
COMFY = {
    "flux2_klein": r"transformer_blocks\.\d+\.(attn\.(to_[qkv]|add_[qkv]_proj|to_out\.0|to_add_out)"
    r"|ff(_context)?\.linear_(in|out))|single_transformer_blocks\.\d+\.attn\.(to_qkv_mlp_proj|to_out)",
    "z_image": r"(layers|noise_refiner|context_refiner)\.\d+\.(attention\.to_([qkv]|out\.0)|feed_forward\.w[123]"
    r"|adaLN_modulation\.0)",
    "qwen_image": r"transformer_blocks\.\d+\..+",
    "sana": r"transformer_blocks\.\d+\.attn[12]\.to_([qkv]|out\.0)",
}


@pytest.fixture(scope="session")
def flows(tmp_path_factory):
    return {name: build(tmp_path_factory.mktemp(name)) for name, build in flow_pipelines.FAMILIES.items()}


@pytest.fixture(autouse=True)
def sana_at_any_size(monkeypatch):
    """Its pipeline insists on multiples of 32, whatever the stride of its autoencoder."""
    monkeypatch.setattr(diffusers.SanaPipeline, "check_inputs", lambda *_: None)


def stock(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def theirs(pipeline, family, size=(16, 16)):
    (channels, stride), (height, width) = NOISE[family], size
    keys = child_keys(root_key(0, Purpose.SAMPLE), torch.arange(1))
    noise = normal(keys, Purpose.NOISE, (channels, height // stride, width // stride))
    noise = noise.flatten(2).mT if family == "qwen_image" else noise
    options = {"num_inference_steps": STEPS, "height": height, "width": width, **GUIDED[family]}
    return pipeline(prompt=PROMPT, latents=noise, output_type="pt", **options).images


def ours(model):
    sampling = model.spec.sampling.but(sample_steps=STEPS, guidance=GUIDANCE)
    request = plan_samples(model, 1, 0, sampling, ConditionRequest(prompt=[PROMPT]))
    return sample_all(model, replace(request, batch_size=1))


def record_rows(transformer):
    """Returns the list that gets, for each image of each call, the arguments that concern it and without padding."""
    rows = []

    def record(module, arguments, keywords):
        given = inspect.signature(module.forward).bind(*arguments, **keywords).arguments
        given = {{"x": "hidden_states", "t": "timestep", "cap_feats": "text"}.get(k, k): v for k, v in given.items()}
        text = given.get("text") or given["encoder_hidden_states"]
        masks = given.get("encoder_hidden_states_mask", given.get("encoder_attention_mask"))
        for index, image in enumerate(given["hidden_states"]):
            row = {"image": image, "time": given["timestep"][index].float()}
            row["text"] = text[index] if masks is None else text[index][masks[index].bool()]
            row |= {key: given[key].reshape(-1, 4) for key in ("img_ids", "txt_ids") if key in given}
            rows.append(row | {"shape": torch.tensor(given["img_shapes"][index])} if "img_shapes" in given else row)

    transformer.register_forward_pre_hook(record, with_kwargs=True)
    return rows


@every_family
def test_the_stock_pipeline_has_our_arguments_and_our_picture_and_so_has_it_with_each_export(flows, quick, family):
    lora = "--lora-rank 2 --lora-alpha 8 --lr 0.1 --image-size 16 --trigger-word zyx"
    succeed(f"train --from {flows[family]} {quick} {lora} --out run")
    for kind in ("lora", "diffusers"):
        succeed(f"export run --format {kind} --out {kind} --no-pictures")
    pipeline, model = stock(flows[family]), load("run")
    of_base = theirs(pipeline, family)

    pipeline.load_lora_weights("lora", weight_name="pytorch_lora_weights.safetensors")
    their_rows, our_rows = record_rows(pipeline.transformer), record_rows(model.network)
    tuned = ours(model)
    assert difference(theirs(pipeline, family), tuned) < ROUNDING < difference(of_base, tuned) / 20
    if family == "sana":  # which has the negative first
        their_rows = [their_rows[index ^ 1] for index in range(len(their_rows))]
    # Sana begins at a sigma of 0.9997, and its pipeline does not scale the noise to that.
    torch.testing.assert_close(our_rows[:2], their_rows[:2], atol=1e-5, rtol=4e-4 if family == "sana" else 1e-5)
    times = [torch.stack([row["time"] for row in rows]) for rows in (our_rows, their_rows)]
    torch.testing.assert_close(*times)
    assert difference(theirs(stock("diffusers"), family), tuned) < ROUNDING

    file = load_file("lora/pytorch_lora_weights.safetensors")
    assert all(re.fullmatch(rf"transformer\.({COMFY[family]})\.lora_[AB]\.weight", name) for name in file)
    assert any("to_qkv_mlp_proj" in name for name in file) == (family == "flux2_klein")
    saved = checkpoint("run")
    assert len(saved["opt"]["state"]) == len(saved["model"]) == len(file)  # each has a gradient, or DDP would wait

    # At another size the levels are shifted otherwise. Without its adapter, the run is its base.
    sizes = "--height 12 --width 24 --batch-size 1 --domain-guidance 0"
    succeed(f"sample run --prompt '{PROMPT}' --steps {STEPS} --guidance {GUIDANCE} --count 1 {sizes} --out drawn")
    pipeline.unload_lora_weights()
    drawn = torch.tensor(pixels(Path("drawn", *names("drawn")))).permute(2, 0, 1) / 255
    assert difference(theirs(pipeline, family, (12, 24)), drawn) < 1 / 255

    succeed(f"train --from {flows[family]} --from-lora lora {quick} --image-size 16 --steps 1 --lr 1e-12 --out next")
    assert difference(ours(load("next")), tuned) < ROUNDING
    made, snippet = {}, re.search(r"```python\n(.*?)```", Path("lora/README.md").read_text(), re.DOTALL)[1]
    Path(flows[family].name).symlink_to(flows[family])
    exec(snippet.replace('"."', '"lora"').replace("height=", "num_inference_steps=2, height="), made)
    assert made["image"].size == (16, 16)


def as_the_example_does(pipeline, family, image, caption, quantile, epsilon):
    """Returns the loss of one image by the steps of diffusers' example for the family, with its stock helpers."""
    vae, transformer = pipeline.vae, pipeline.transformer
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(pipeline.scheduler.config)
    index = (quantile * 1000).long()
    sigma, timestep = scheduler.sigmas[index], scheduler.timesteps[index]

    if family == "flux2_klein":
        latent = pipeline._encode_vae_image(image, None)
    elif family == "z_image":
        latent = (vae.encode(image).latent_dist.mode() - vae.config.shift_factor) * vae.config.scaling_factor
    elif family == "qwen_image":  # the example draws from this posterior, and we take its mean
        mean, std = (torch.tensor(vae.config[key]).view(1, -1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
        latent = (vae.encode(image[:, :, None]).latent_dist.mode() - mean) / std
        epsilon = pipeline._unpack_latents(epsilon.flatten(2).mT, 16, 16, 2)
    else:
        latent = vae.encode(image).latent * vae.config.scaling_factor
    noisy = (1 - sigma) * latent + sigma * epsilon

    if family == "flux2_klein":
        (text, text_ids), ids = pipeline.encode_prompt(caption), pipeline._prepare_latent_ids(latent)
        tokens = transformer(pipeline._pack_latents(noisy), text, timestep / 1000, ids, text_ids).sample
        prediction = pipeline._unpack_latents_with_ids(tokens, ids)
    elif family == "z_image":
        text = pipeline.encode_prompt(caption)[0]
        prediction = -transformer([noisy[0, :, None]], (1000 - timestep) / 1000, text).sample[0][None, :, 0]
    elif family == "qwen_image":
        packed = pipeline._pack_latents(noisy.permute(0, 2, 1, 3, 4), 1, 2, 8, 8)
        tokens = transformer(packed, *pipeline.encode_prompt(caption), timestep / 1000, [(1, 4, 4)]).sample
        prediction = pipeline._unpack_latents(tokens, 16, 16, 2)
    else:  # with the example's --complex_human_instruction, as the pipeline samples
        instruction = inspect.signature(pipeline.__call__).parameters["complex_human_instruction"].default
        text, mask, *_ = pipeline.encode_prompt(caption, complex_human_instruction=instruction)
        prediction = transformer(noisy, text, timestep, encoder_attention_mask=mask).sample
    return (prediction - (epsilon - latent)).square().mean()


@every_family
@torch.no_grad()
def test_a_training_step_has_the_noise_level_the_input_and_the_target_of_diffusers_example(flows, captioned, family):
    job = {"from_": str(flows[family]), "data": str(captioned), "out": "run", "image_size": 16, "steps": 1}
    trainer = trainer_for(**job, batch_size=3, lora_rank=1, condition_dropout=0, trigger_word="cat")
    batch = next(trainer._run.feed.steps_after(0))[0].batch
    assert len(set(map(len, batch.condition.captions))) > 1  # so that some are padded
    pipeline = stock(flows[family])
    their_rows, our_rows = record_rows(pipeline.transformer), record_rows(trainer.model.network)

    draws = uniforms(batch.keys, {Purpose.NOISE_LEVEL: (), Purpose.NOISE: trainer.model.noise_shape})
    quantiles, epsilon = (batch.positions + draws[Purpose.NOISE_LEVEL]) / 3, normal_quantile(draws[Purpose.NOISE])
    examples = zip(batch.images[:, None], batch.condition.captions, quantiles[:, None], epsilon[:, None], strict=True)
    losses = torch.stack([as_the_example_does(pipeline, family, *example) for example in examples])
    torch.testing.assert_close(trainer.model.train()(batch)["loss"], losses.mean())
    for mine, other in zip(our_rows, their_rows, strict=True):
        torch.testing.assert_close(
            mine, other | {k: v[None] for k, v in other.items() if k == "shape"}, atol=1e-4, rtol=1e-4
        )


def test_dreambooth_in_phases_resumes_to_the_bit_and_never_has_the_text_encoder_while_it_trains(
    flows, captioned, monkeypatch
):
    loads, real = [], transformers.Qwen3Model.from_pretrained

    def noting(*arguments, **options):
        encoder = real(*arguments, **options)
        loads.append(weakref.ref(encoder.embed_tokens.weight))
        return encoder

    monkeypatch.setattr(transformers.Qwen3Model, "from_pretrained", noting)
    Path("phases.toml").write_text("[[phases]]\nsteps = 1\n[[phases]]\nsteps = 2\ngroup_lr = { transformer = 0.01 }")
    job = {"from_": str(flows["z_image"]), "data": str(captioned), "image_size": 16, "batch_size": 2, "lora_rank": 2}
    job |= {"class_data": str(captioned), "class_prompt": "toy", "preview_prompts": ["a long prompt", "short"]}
    job |= {"config": "phases.toml", "cache_dir": "cache", "num_samples": 2, "sample_steps": 2, "noise_shift": 2}
    for out, stop in (("whole", 3), ("run", 2), ("run", 3)):
        trainer = trainer_for(**job, out=out, stop_at_step=stop)
        assert not any(isinstance(each, transformers.Qwen3Model) for each in trainer.model.modules())
        assert loads[0]() is None
        trainer.train()
    assert_same_run("whole", "run")
    assert len(loads) == 1 and all(column("run", "prior_loss")) and pixels("run/sample-2.png").std()

    files = list(Path("cache").glob("**/text-*/" + "?" * 32))
    lengths = sorted(load_file(file)["text_embeddings"].shape[1] for file in files)
    assert [length - lengths[0] for length in lengths] == [0, 3, 5, 5, 5, 5, 6, 13]  # each has its own length
    files[0].write_bytes(files[0].read_bytes()[:-9])
    trainer_for(**job, out="again").train()
    assert_same_run("whole", "again")


def test_a_base_in_4_bits_trains_much_as_the_whole_one_resumes_and_is_not_what_is_exported(flows, quick):
    family = "qwen_image"
    command = f"train --from {flows[family]} {quick} --image-size 16 --lora-rank 2 --lr 0.02"
    for flags in ("plain", "whole --quantize-base", "run --quantize-base --stop-at-step 1", "run"):
        succeed(f"{command} --out {flags}")
    assert_same_run("whole", "run")
    assert column("plain", "loss") != column("run", "loss") == pytest.approx(column("plain", "loss"), rel=0.03)

    def frozen_bytes(run):
        blocks = load(run).network.transformer_blocks
        return sum(each.nbytes for name, each in blocks.named_parameters() if "lora" not in name and each.ndim > 1)

    assert frozen_bytes("plain") == 8 * frozen_bytes("run")
    succeed("export run --format diffusers --out merged --no-pictures")
    succeed("export run --format lora --out adapter --no-pictures")
    pipeline = stock(flows[family])
    pipeline.load_lora_weights("adapter", weight_name="pytorch_lora_weights.safetensors")
    assert difference(theirs(pipeline, family), theirs(stock("merged"), family)) < ROUNDING


@pytest.mark.parametrize("family", ["z_image", "qwen_image", "sana"])  # a CPU is slow at bf16, and klein's text is long
def test_a_base_in_bf16_is_opened_and_trained_in_bf16(flows, captioned, family):
    diffusers.DiffusionPipeline.from_pretrained(flows[family], dtype=torch.bfloat16).save_pretrained("half")
    assert {each.dtype for each in open_base("half").model.network.parameters()} == {torch.bfloat16}
    job = {"from_": "half", "data": str(captioned), "image_size": 16, "steps": 1, "batch_size": 1, "lora_rank": 1}
    job |= {"instance_prompt": "a", "num_samples": 0, "activation_checkpointing": True}
    for precision in ("bf16", "fp32"):
        trainer_for(**job, out=precision, base_precision=precision).train()
    assert column("bf16", "loss") == pytest.approx(column("fp32", "loss"), rel=0.05)


@pytest.mark.parametrize("kind", ["lora", "diffusers"])
def test_the_card_of_a_run_in_half_precision_does_not_load_it_in_fp32(flows, quick, kind):
    half = "--steps 1 --image-size 16 --lora-rank 1 --base-precision bf16"
    succeed(f"train --from {flows['z_image']} {quick} {half} --out run")
    succeed(f"export run --format {kind} --out {kind} --no-pictures")
    Path(flows["z_image"].name).symlink_to(flows["z_image"])
    made, snippet = {}, re.search(r"```python\n(.*?)```", Path(kind, "README.md").read_text(), re.DOTALL)[1]
    exec(snippet.replace('"."', repr(kind)).replace("height=", "num_inference_steps=1, height="), made)
    assert made["pipeline"].transformer.dtype == made["pipeline"].text_encoder.dtype == torch.bfloat16


@pytest.mark.parametrize("qk_norm", [None, "rms_norm_across_heads"])
@torch.no_grad()
def test_sanas_sums_over_the_tokens_of_a_large_image_do_not_overflow_in_fp16(qk_norm):
    folder = flow_pipelines.sana("sana", qk_norm=qk_norm)
    model, transformer = open_base(folder).model, stock(folder).transformer
    for attention in (each.transformer_blocks[0].attn1 for each in (model.network, transformer)):
        for layer in (attention.norm_q, attention.norm_k) if qk_norm else (attention.to_q, attention.to_k):
            layer.weight *= 8
    latents, time, text = torch.randn(1, 4, 32, 32), torch.tensor([500.0]), torch.randn(1, 5, 16)
    model.network.half()
    condition = Condition(text_embeddings=text, text_mask=torch.ones(1, 5))
    prediction = model.backbone.predict(NoisyImages(latents, time, latents, time), condition)
    torch.testing.assert_close(prediction, transformer(latents, text, time).sample, atol=0.01, rtol=0)


def test_a_transformer_in_a_single_file_takes_the_rest_from_its_pipeline(flows, quick, refused):
    tensors = stock(flows["qwen_image"]).transformer.state_dict()
    save_file({f"model.diffusion_model.{name}": 0.9 * each for name, each in tensors.items()}, "mix.safetensors")
    assert "a transformer of Qwen-Image. Give --base-config" in refused("train --from mix.safetensors")
    put_in_the_hubs_cache(flows["qwen_image"], "someone/rest", "a" * 40)
    succeed(f"train --from mix.safetensors --base-config someone/rest {quick} --image-size 16 --lora-rank 2 --out run")
    succeed("export run --format lora --out adapter --no-pictures")
    made, snippet = {}, re.search(r"```python\n(.*?)```", Path("adapter/README.md").read_text(), re.DOTALL)[1]
    exec(snippet.replace('"."', '"adapter"').replace("height=", "num_inference_steps=2, height="), made)
    assert difference(theirs(made["pipeline"], "qwen_image"), ours(load("run"))) < ROUNDING
    assert difference(theirs(stock("someone/rest"), "qwen_image"), ours(load("run"))) > 0.01

    save_file({name: each.to(torch.float8_e4m3fn) for name, each in tensors.items()}, "fp8.safetensors")
    assert "quantized already" in refused("train --from fp8.safetensors --base-config someone/rest")
    assert "Cannot load" in refused(f"train --from mix.safetensors --base-config {flows['sana']}")


def test_a_lora_under_the_original_names_is_continued(flows, quick):
    torch.manual_seed(0)
    name = "diffusion_model.single_blocks.0.linear2"
    down, up = torch.randn(2, 32 + 96), torch.randn(32, 2) / 8
    save_file({f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}, "theirs.safetensors")
    command = f"train --from {flows['flux2_klein']} --from-lora theirs.safetensors {quick} --image-size 16 --lr 1e-12"
    succeed(f"{command} --out run")
    pipeline = stock(flows["flux2_klein"])
    pipeline.transformer.single_transformer_blocks[0].attn.to_out.weight.data += up @ down
    assert difference(theirs(pipeline, "flux2_klein"), ours(load("run"))) < ROUNDING


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train-text-encoder", "rules out --train-text-encoder"),
        ("--shuffle-tags", "rules out --shuffle-tags"),
        ("--no-cache-text", "rules out --no-cache-text"),
        ("--clip-skip 2", "--clip-skip is for Stable Diffusion"),
        ("--vae other", "--vae is for Stable Diffusion"),
        ("--quantize-base", "needs --lora-rank"),
        ("--min-snr 5", "needs --objective ddpm"),
        ("--prediction noise", "needs --objective ddpm"),
        ("--image-size 18", "a multiple of 4"),
    ],
)
def test_what_a_flow_transformer_cannot_do_is_refused_by_name(flows, quick, refused, flags, message):
    assert message in refused(f"train --from {flows['z_image']} {quick} {flags}")
