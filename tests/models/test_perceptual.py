"""The feature loss, the critic and REPA, on a ResNet-18 with random weights."""

import logging
import math
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision.models.feature_extraction import create_feature_extractor

from ddpm_trainer import load
from ddpm_trainer.config.objectives import PerceptualOptions
from ddpm_trainer.config.sampling import SamplingOptions
from ddpm_trainer.models.losses import Judged, fork_with_limit
from ddpm_trainer.models.perceptual import FrozenFeatures, RepaLoss, perceptual_terms
from ddpm_trainer.networks.layers import TokenStack
from ddpm_trainer.networks.resnet import MAP_WIDTHS, ResNetFeatures
from tests.helpers import ROOT, assert_same_run, checkpoint, column, finish, launch, pixels, succeed, trainer_for
from tests.scenes import scene


@pytest.fixture(scope="module")
def resnet():
    torch.manual_seed(0)
    network = torchvision.models.resnet18()
    network(torch.randn(4, 3, 32, 32) + 1)  # gives the batch norms statistics that matter
    return network.eval()


@pytest.fixture(scope="module")
def folder(resnet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet")
    save_file(resnet.state_dict(), folder / "model.safetensors")
    return folder


@pytest.fixture
def losses(folder):
    return f"--feature-loss 0.5 --critic-loss 0.2 --repa-loss 0.2 --loss-network {folder} --image-size 18x20"


@pytest.fixture
def in_fp32(monkeypatch):
    monkeypatch.setattr("ddpm_trainer.models.perceptual.has_native_bf16", lambda device: False)


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """Colour images, enough and large enough for the defaults for photographs."""
    path = tmp_path_factory.mktemp("photographs") / "images.npy"
    np.save(path, np.stack([scene(seed, (42, 42)) for seed in range(130)]))
    return path


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """The revisions that a stand-in for the hub has been asked for."""
    snapshot = shutil.copytree(folder, tmp_path / "snapshots" / "abc123")
    asked = []

    def download(name, file, revision):
        asked.append(revision)
        return str(snapshot / file)

    monkeypatch.setattr("ddpm_trainer.core.hub.hf_hub_download", download)
    return asked


def perceptual_loss(resnet, feature_weight, critic_loss):
    torch.manual_seed(0)
    options = PerceptualOptions(feature_loss=feature_weight, critic_loss=critic_loss)
    return perceptual_terms(options, FrozenFeatures(ResNetFeatures(resnet.state_dict()), options), network=None)


def images(seed):
    return torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(seed)) - 0.5


def call(terms, estimate, clean):
    judged = Judged(clean, torch.tensor([1, 2]), estimate, torch.tensor([0.3, 0.7]))
    results = {term.name: term(judged) for term in terms}
    total = sum(weighted for _, weighted in results.values())
    return SimpleNamespace(total=total, terms={name: logged for name, (logged, _) in results.items()})


def repa_against(maps):
    """The loss, where the frozen network's deep maps are made from the projected tokens."""
    stack = TokenStack((2, 2), width=8, embedding_width=4, depth=1, token_mixer="gate", dropout=0)
    features = SimpleNamespace(precision=nullcontext)
    repa = RepaLoss(1.0, features, torch.nn.Sequential(stack))
    projected = (
        repa.modules()["projector"](stack(torch.randn(2, 8, 2, 2), torch.ones(2, 4)))
        .detach()
        .split(list(MAP_WIDTHS[1:]), dim=1)
    )
    with torch.no_grad():
        stack(torch.randn(2, 8, 2, 2), torch.ones(2, 4))  # as sampling does, which must not be listened to
    features.real = lambda _: [None, *map(maps, projected)]
    return repa(None)[0].item()


def test_the_features_are_torchvisions_at_unit_length(resnet):
    layers = create_feature_extractor(resnet, ["relu", "layer1", "layer2", "layer3"])
    normalised = torchvision.models.ResNet18_Weights.DEFAULT.transforms(crop_size=32, resize_size=32)(
        images(0) / 2 + 0.5
    )
    for ours, theirs in zip(ResNetFeatures(resnet.state_dict())(images(0)), layers(normalised).values(), strict=True):
        torch.testing.assert_close(ours, F.normalize(theirs), atol=1e-4, rtol=0)


def test_the_feature_loss_is_zero_only_for_the_clean_image(resnet):
    loss = perceptual_loss(resnet, 1, 0)
    assert call(loss, images(0), images(0)).total == 0 < call(loss, images(1), images(0)).total


def test_the_critic_descends_its_loss_and_the_network_ascends_it(resnet, in_fp32):
    loss = perceptual_loss(resnet, 0, 0.5)
    estimate = images(1).requires_grad_()
    before = call(loss, estimate, images(0))
    before.total.backward()
    assert before.terms["critic_loss"].item() == pytest.approx(2 * math.log(2), rel=0.1)

    moved = estimate - 0.05 * estimate.grad / estimate.grad.norm()
    assert call(loss, moved, images(0)).terms["critic_loss"] > before.terms["critic_loss"]
    torch.optim.SGD(loss[0].groups()["critic"].parameters(), 0.01).step()
    assert call(loss, estimate, images(0)).terms["critic_loss"] < before.terms["critic_loss"]


def test_the_critics_weight_scales_only_the_networks_gradient(resnet, in_fp32):
    def gradients(weight):
        loss, estimate = perceptual_loss(resnet, 0, weight), images(1).requires_grad_()
        return torch.autograd.grad(call(loss, estimate, images(0)).total, [estimate, *loss[0]._critic.parameters()])

    (of_estimate, *of_critic), (doubled, *same) = gradients(1), gradients(2)
    torch.testing.assert_close(doubled, 2 * of_estimate, atol=1e-9, rtol=1e-3)
    torch.testing.assert_close(same, of_critic)


def test_the_network_is_pushed_as_far_as_the_critic_doubts_its_estimate(resnet, in_fp32):
    """The slope of -log P(real) in the logit is 1 - P(real)."""
    loss = perceptual_loss(resnet, 0, 1)

    def push(bias):
        for head in loss[0]._critic.heads:
            torch.nn.init.constant_(head.logit.bias, bias)
        estimate = images(1).requires_grad_()
        return torch.autograd.grad(call(loss, estimate, images(0)).total, estimate)[0].norm().item()

    assert push(-10) == pytest.approx(2 * push(0), rel=0.15)
    assert push(10) < push(0) / 1000


def test_repa_is_the_cosine_distance_of_the_projected_tokens_from_each_map():
    assert [repa_against(lambda x: 7 * x), repa_against(torch.neg)] == pytest.approx([0, 2], abs=1e-5)


def test_repa_averages_all_of_a_finer_map_under_each_token():
    def in_corners(projected):
        finer = torch.zeros(*projected.shape[:2], 8, 8)
        finer[..., ::4, ::4] = projected
        return finer

    assert repa_against(in_corners) == pytest.approx(0, abs=1e-5)


def test_repa_alone_trains_the_network_up_to_its_tokens(tiny, losses):
    for out, weight in (("with", 1), ("without", 0)):
        flags = f"--feature-loss 0 --critic-loss 0 --repa-loss {weight} --clip-grad 0 --weight-decay 0"
        tiny(f"--out {out} --steps 1 {losses} {flags}")
    ours, plain = (checkpoint(out)["model"] for out in ("with", "without"))
    moved = {name.split(".")[1] for name in plain if not ours[name].equal(plain[name])}
    assert {"stem", "middle"} <= moved and not {"decoder", "head"} & moved


def test_repa_needs_a_network_with_tokens(pictures, losses, refused):
    assert "--network unet" in refused(f"train --data {pictures} --network ddpm-unet {losses}")


def test_no_gradient_asks_for_a_colour_cast_a_check_pattern_or_an_overshoot(resnet, in_fp32):
    cast = torch.zeros(3, 1, 1, requires_grad=True)
    check = torch.zeros((), requires_grad=True)
    pattern = (-1.0) ** (torch.arange(32)[:, None] + torch.arange(32))
    estimate = images(1) + cast + check * pattern
    estimate.retain_grad()
    call(perceptual_loss(resnet, 1, 1), estimate, images(0) + 0.4).total.backward()
    scale = estimate.grad.abs().sum()
    assert cast.grad.abs().max() < 1e-5 * scale and check.grad.abs() < 1e-3 * scale

    outside = (images(1) + 3).requires_grad_()
    call(perceptual_loss(resnet, 1, 1), outside, images(0)).total.backward()
    assert not outside.grad.any()


@pytest.mark.parametrize("loss_scale", [1, 2**16])
def test_a_fork_cuts_each_examples_second_gradient_to_a_multiple_of_its_first(loss_scale):
    first = torch.tensor([[3.0, 4], [3, 4], [0, 0], [0, 0]]).reshape(4, 1, 1, 2)
    second = torch.tensor([[0.0, 9], [0, 40], [1, 0], [0, 0]]).reshape(4, 1, 1, 2)
    values = torch.ones(4, 1, 1, 2, requires_grad=True)
    for_first, for_second = fork_with_limit(values, most_ratio=2)
    assert for_first.equal(values) and for_second.equal(values)
    (loss_scale * (first * for_first + second * for_second)).sum().backward()
    assert (values.grad / loss_scale).flatten(1).tolist() == [[3, 13], [3, 14], [0, 0], [0, 0]]


def test_a_fork_does_not_hide_an_overflow_from_the_fp16_scaler():
    values = torch.ones(1, 1, 1, 2, requires_grad=True)
    for_first, for_second = fork_with_limit(values, most_ratio=2)
    (for_first + math.inf * for_second).sum().backward()
    assert not values.grad.isfinite().any()


def test_a_critic_of_any_weight_cannot_drown_the_denoising_loss(tiny, losses, in_fp32):
    for weight in (1e6, 1e9):
        tiny(f"--out {weight:g} --steps 1 {losses} --critic-loss {weight}")
    assert column("1e+09", "grad_norm") == pytest.approx(column("1e+06", "grad_norm"), rel=1e-2)


@pytest.mark.parametrize(("faces", "brightness", "warnings"), [(1, 1, 1), (32, 1, 0), (32, 0, 1)])
def test_one_face_or_a_black_grid_is_warned_of_once(tiny, losses, monkeypatch, capsys, faces, brightness, warnings):
    random = np.random.default_rng(0)
    detail = random.integers(0, 100, (faces, 18, 20, 1))
    samples = brightness * (detail + random.integers(0, 150, (32, 1, 1, 3))).astype(np.uint8)
    monkeypatch.setattr("ddpm_trainer.evaluation.copies.sample_bytes", lambda _, __, indices: samples[indices])
    tiny(f"--out run --steps 2 --save-every 1 --num-samples 1 {losses}")
    said = capsys.readouterr().err
    assert said.count("mode collapse") == warnings and "failed" not in said


def test_a_check_for_copies_that_fails_is_warned_of_and_is_not_logged_as_0(tiny, monkeypatch, capsys):
    monkeypatch.setattr("ddpm_trainer.evaluation.copies.Originals.search", lambda *_: 1 / 0)
    tiny("--out run --steps 1 --num-samples 1")
    assert "division by zero" in capsys.readouterr().err and column("run", "val/copies") == [None]


def test_the_logged_loss_is_the_denoising_loss_and_the_gradient_is_not(tiny, losses):
    tiny(f"--out with --steps 2 {losses}")
    tiny("--out without --steps 2 --image-size 18x20")
    assert column("with", "loss")[0] == column("without", "loss")[0]
    assert column("with", "loss")[1] != column("without", "loss")[1]
    assert min(column("with", "feature_loss") + column("with", "critic_loss")) > 0


@pytest.mark.parametrize(
    "flags",
    ["--optimizer muon", "--mixed-precision fp16 --objective ddpm", "--channels 1 --objective edm --accumulate 2"],
)
def test_a_run_with_a_critic_resumes_to_the_bit(tiny, losses, flags):
    for out, stop in (("whole", 4), ("broken", 2), ("broken", 4)):
        tiny(f"--out {out} --steps 4 --batch-size 2 --stop-at-step {stop} {losses} {flags}")
    assert_same_run("whole", "broken")
    assert column("whole", "critic_loss")[-1] > 0


def test_one_global_batch_gives_one_run_on_any_layout(pictures, losses):
    flags = f"{ROOT / 'train.py'} --recipe tiny --data {pictures} --num-samples 0 --steps 3 --batch-size 5 {losses}"
    succeed(f"train {flags.partition(' ')[2]} --out one")
    finish(launch(f"{flags} --out four --accumulate 2", processes=2))
    for name in ("loss", "feature_loss", "critic_loss", "repa_loss", "grad_norm"):
        assert column("four", name) == pytest.approx(column("one", name), rel=1e-2)  # it may be in bf16


def test_the_critic_has_adam_without_momentum_and_leaves_muons_choice_alone(tiny, losses):
    tiny(f"--out with --steps 1 --optimizer muon --lr 0.1 {losses}")
    tiny("--out without --steps 1 --optimizer muon --image-size 18x20")
    model, critic, _ = checkpoint("with")["opt"]["param_groups"]
    assert model["orthogonal"] == checkpoint("without")["opt"]["param_groups"][0]["orthogonal"]
    assert (critic["name"], critic["lr"], critic["betas"][0], any(critic["orthogonal"])) == ("critic", 2e-3, 0, False)


def test_the_critic_trains_in_every_phase_at_its_own_rate(tiny, losses):
    Path("phases.toml").write_text('[[phases]]\nsteps = 1\nlr = 0.1\ntrain = ["model"]\n')
    tiny(f"--out run --config phases.toml --critic-lr 0.01 {losses}")
    assert (column("run", "lr/model"), column("run", "lr/critic")) == ([0.1], [0.01])
    succeed("train --config run/config.toml --critic-loss 0 --out other")


def test_the_critic_is_in_no_export_and_the_frozen_network_in_no_file(tiny, losses, folder):
    shutil.copytree(folder, "mine")
    tiny(f"--out run --steps 4 --save-every 1 {losses} --loss-network mine")
    shutil.rmtree("mine")
    succeed("export run --out exported --ema-length 0.1")
    assert {name.split(".")[0] for name in checkpoint("run")["model"]} == {"network", "critic", "projector"}
    assert {name.split(".")[0] for name in load_file("exported/model.safetensors")} == {"network"}
    assert str(Path.cwd()).encode() not in b"".join(path.read_bytes() for path in Path("exported").iterdir())
    assert load("exported").sample(1).shape == load("run").sample(1).shape == (1, 3, 18, 20)


def test_a_resume_never_trains_on_another_loss(tiny, losses, folder, resnet, refused):
    shutil.copytree(folder, "mine")
    tiny(f"--out run --steps 2 --stop-at-step 1 {losses} --loss-network mine")
    Path("mine").rename("moved")
    assert "need their network" in refused("train --out run")
    save_file(resnet.state_dict() | {"conv1.weight": 2 * resnet.conv1.weight}, "other.safetensors")
    assert "the weights of --loss-network" in refused("train --out run --loss-network other.safetensors")
    save_file({"weight": torch.zeros(1)}, "wrong.safetensors")
    assert "is not a ResNet-18" in refused("train --out run --loss-network wrong.safetensors")
    succeed("train --out run --loss-network moved")
    assert checkpoint("run")["step"] == 2


@pytest.mark.parametrize("flags", ["", "--lora-rank 2"])
def test_a_fine_tune_keeps_the_losses_with_a_new_critic(tiny, losses, pictures, flags):
    tiny(f"--out base --steps 1 {losses}")
    for stop in (1, 2):
        succeed(
            f"train --from base --data {pictures} --out run --steps 2 --stop-at-step {stop} --num-samples 0 {flags}"
        )
    assert min(column("run", "critic_loss")) > 0 and not checkpoint("run")["settings"]["repa_loss"]
    assert load("run").sample(1).isfinite().all()
    succeed(f"train --from base --data {pictures} --out adaptive --steps 1 --optimizer prodigy --dry-run")


def test_photographs_get_the_losses_by_default_and_a_resume_asks_for_the_same_revision(photographs, hub):
    succeed(f"train --data {photographs} --out run --steps 2 --stop-at-step 1 --num-samples 0")
    assert hub[0] is None
    hub.clear()
    succeed("train --out run")
    settings = checkpoint("run")["settings"]
    assert set(hub) == {"abc123"} and min(settings[f"{name}_loss"] for name in ("feature", "critic", "repa")) > 0
    assert settings.keys() >= PerceptualOptions.model_fields.keys()


def test_offline_a_new_run_says_so_in_one_line_and_trains_as_without_them(photographs, capsys):
    train = f"train --data {photographs} --steps 1 --num-samples 0"
    succeed(f"{train} --out offline")
    (line,) = capsys.readouterr().err.splitlines()
    assert "without the perceptual losses" in line
    succeed(f"{train} --out off --no-perceptual")
    assert not capsys.readouterr().err
    assert_same_run("offline", "off")


def test_the_hubs_own_retries_are_not_printed(photographs, monkeypatch):
    logger, would_print = logging.getLogger("huggingface_hub.utils._http"), []

    def download(*_, **__):
        would_print.append(logger.isEnabledFor(logging.WARNING))
        raise ConnectionError

    monkeypatch.setattr("ddpm_trainer.core.hub.hf_hub_download", download)
    succeed(f"train --data {photographs} --steps 1 --dry-run")
    assert would_print == [False] and logger.isEnabledFor(logging.WARNING)


def test_offline_a_loss_that_was_asked_for_is_not_left_out(photographs, refused):
    assert "Cannot download timm/resnet18.a1_in1k" in refused(f"train --data {photographs} --feature-loss 1 --steps 1")


@pytest.mark.parametrize("flags", ["--recipe tiny", "--image-size 28", "--channels 4", "--no-perceptual"])
def test_other_recipes_download_nothing(photographs, hub, flags, capsys):
    succeed(f"train --data {photographs} --steps 1 --dry-run {flags}")
    assert not hub and "feature loss" not in capsys.readouterr().out


def test_the_defaults_can_be_asked_for_on_large_photographs(photographs, hub, capsys, refused):
    succeed(f"train --data {photographs} --steps 1 --dry-run --perceptual --image-size 100")
    assert "feature loss" in capsys.readouterr().out
    for flags, cause in (("--recipe tiny", "cannot go with --recipe"), ("--condition grayscale", "for colouring")):
        assert cause in refused(f"train --data {photographs} --steps 1 --perceptual {flags}")


def test_the_default_batch_grows_to_fit_the_accumulation(photographs, hub, capsys):
    succeed(f"train --data {photographs} --steps 1 --dry-run --accumulate 32")
    plan = capsys.readouterr().out
    assert "feature loss" in plan and "of 32 examples" in plan


@pytest.mark.parametrize(("first", "then"), [("perceptual", "no-perceptual"), ("no-perceptual", "perceptual")])
def test_a_resume_says_that_it_keeps_its_losses(photographs, hub, capsys, first, then):
    succeed(f"train --data {photographs} --out run --steps 2 --stop-at-step 1 --num-samples 0 --{first}")
    succeed(f"train --out run --{then}")
    assert "keeps the losses that it has" in capsys.readouterr().err
    assert bool(checkpoint("run")["settings"].get("critic_loss")) == (first == "perceptual")


def test_offline_a_fine_tune_is_told_how_to_do_without_the_losses(photographs, folder, refused):
    train = f"train --data {photographs} --steps 1 --num-samples 0"
    succeed(f"{train} --out base --loss-network {folder}")
    fine_tune = f"{train} --out tuned --from base --loss-network timm/resnet18.a1_in1k"
    way_on = "--feature-loss 0 --critic-loss 0"
    assert way_on in refused(fine_tune)
    succeed(f"{fine_tune} {way_on}")


@pytest.mark.parametrize(
    ("flag", "logged"),
    [("--critic-loss 0", "feature_loss"), ("--feature-loss 0", "critic_loss"), ("--repa-loss 0", "critic_loss")],
)
def test_each_loss_can_be_turned_off_alone(photographs, hub, flag, logged):
    succeed(f"train --data {photographs} --out run --steps 1 --num-samples 0 {flag}")
    assert column("run", logged)[0] > 0
    assert checkpoint("run")["settings"][flag[2:-2].replace("-", "_")] == 0


def test_sampling_calls_the_network_only_for_its_few_steps(photographs, hub):
    model, sigmas = trainer_for(data=str(photographs), steps=1).model.eval(), []
    model.network.register_forward_hook(lambda _, inputs, __: sigmas.append(inputs[1][0].item() / 1000))
    model.sample(1)
    first, last = (-model.mixture.handover).sigmoid().item(), model.spec.sampling.final_noise
    assert first <= model.spec.mixture.mixture_until + 1e-6
    assert sigmas == pytest.approx(np.linspace(first, last, model.spec.sampling.sample_steps), abs=1e-5)

    for strength in (0.1, 0.4, 0.7):
        of_mixture, levels = model.backbone.sampling_levels(model.objective, model.spec.sampling, strength)
        assert not of_mixture and 1 / (1 + math.exp(levels[0])) == pytest.approx(strength * first)
    assert model.spec.sampling_with(SamplingOptions(mixture_steps=0)).sample_steps == 50


def test_every_way_to_sample_works_after_the_mixtures_steps(photographs, hub):
    succeed(f"train --data {photographs} --out run --steps 1 --lr 1e-9 --num-samples 0 --held-out 0")
    model, real = load("run"), np.load(photographs)
    for sampler in ("adams-bashforth", "ancestral", "euler", "heun", "dpmpp-2m", "dpmpp-2m-sde"):
        # An untrained network leaves the mixture's own samples, whose colours vary as the data's do.
        assert (255 * model.sample(16, sampler=sampler)).std() == pytest.approx(real.std(), rel=0.35), sampler

    Image.fromarray(real[0]).save("image.png")
    Image.fromarray(np.uint8(255 * (np.arange(42) >= 21))[None].repeat(42, 0)).save("mask.png")
    succeed("sample run --count 1 --out painted --image image.png --mask mask.png")
    succeed("sample run --count 1 --out varied --image image.png --strength 0.3")
    painted, varied = (abs(pixels(f"{out}/sample-000000.png") - real[0]) for out in ("painted", "varied"))
    assert painted[:, :21].max() == 0 and painted[:, 21:].mean() > 1.3 * varied.mean()
