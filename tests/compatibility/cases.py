"""The runs in tests/fixtures/release-N: one for each kind of model and optimizer, paused half-way.

Each function works in a copy of a fixture folder.
"""

import shlex
from unittest.mock import patch

import torch
from torch import nn
from torch.utils.data import DataLoader

from ddpm_trainer import Diffusion, Images, Trainer, load
from ddpm_trainer.cli.main import main
from tests.compatibility.loss_network import write_loss_network

PAUSE, END = 3, 6

_COMMON = "--data pictures --batch-size 4 --save-every 3 --num-samples 2 --sample-steps 4 --threads 1"
_STEPS = f"--steps {END}"
_UNET = "--widths 8,8 --depth 1"
_DREAMBOOTH = "--instance-prompt 'a sks dog' --class-data pictures/odd --class-prompt 'a dog' --prior-weight 0.5"

_RELEASE_1 = {
    "classes": f"{_STEPS} {_UNET} --mixture-clusters 2 --class-conditional --flip --shift 1 --held-out 0.25",
    "ddpm-unet": f"{_STEPS} --network ddpm-unet --widths 8 --attention-stages 0 --objective ddpm --min-snr 5 "
    "--optimizer adamw --dropout 0.1 --accumulate 2",
    "transformer": f"{_STEPS} --network transformer --widths 8 --depth 1 --objective edm --optimizer prodigy",
    "dadapt-adam": f"{_STEPS} {_UNET} --objective ddpm --prediction clean --zero-terminal-snr --optimizer dadapt-adam",
    "dadapt-adan": f"--config phases.toml {_UNET} --token-mixer attention --noise-shift 2 --optimizer dadapt-adan",
    "fine-tune": f"{_STEPS} --from bases/own.pt --no-class-conditional",
    "lora": f"{_STEPS} --from bases/own.pt --lora-rank 2 --lr 0.02",
    "pipeline": f"{_STEPS} --from bases/unconditional --min-snr 5 --lr 1e-3",
    "captions": f"{_STEPS} --from bases/text --lora-rank 2 --lr 0.02 --condition-dropout 0.5",
    "dreambooth": f"{_STEPS} --from bases/text --lora-rank 2 --lr 0.02 --train-text-encoder {_DREAMBOOTH}",
}

LOSS_NETWORK = "loss-network"
_LOSSES = f"--feature-loss 0.5 --critic-loss 0.2 --repa-loss 0.2 --loss-network {LOSS_NETWORK}"
_SMALL = f"{_STEPS} --widths 8 --depth 1 --image-size 8"
_RELEASE_2 = {
    "mixture": f"{_SMALL} --mixture-clusters 2 --class-conditional --flip --augment 0.5 --held-out 0.25",
    "critic": f"{_SMALL} --image-size 16 --patch-size 2 {_LOSSES}",
    "pairs": f"{_SMALL} --condition-data inputs --held-out 0.25",
    "side-by-side": f"{_SMALL} --condition left",
    "upscaling": f"{_SMALL} --condition downscale:2 --degrade",
    "colouring": f"{_SMALL} --condition grayscale",
    "inpainting": f"{_SMALL} --condition mask",
    "latents": f"{_SMALL} --vae bases/sdxl/vae --image-size 16 --flip",
    "sdxl": f"{_STEPS} --from bases/sdxl --data shapes --buckets --lora-rank 2 --lr 0.02 --trigger-word sks",
}

OWN_MODULE, OWN_NETWORK = "own-module", "own-network"
COMMANDS = _RELEASE_1 | _RELEASE_2
CASES = {1: [*_RELEASE_1, OWN_MODULE], 2: [*_RELEASE_2, OWN_NETWORK]}
"""By the release that wrote them."""

EXPORTS = {1: {"export": "classes"}, 2: {"export": "mixture", "export-latents": "latents", "export-sdxl": "sdxl"}}
"""Each release's exports, with the case that each is of."""

SAMPLE_OPTIONS: dict[str, dict] = {
    "classes": {"label": "odd", "guidance": 2.0},
    "captions": {"prompt": "an odd one"},
    "dreambooth": {"prompt": "a sks dog"},
    "mixture": {"label": "odd", "guidance": 2.0},
    **{case: {"input": "inputs/odd/1.png"} for case in ("pairs", "side-by-side", "upscaling", "colouring")},
    "inpainting": {"input": "inputs/odd/1.png", "mask": "mask.png"},
    "sdxl": {"prompt": "sks wide"},
}
EXPORT_OPTIONS = SAMPLE_OPTIONS | {"classes": {"label": "odd"}}


class Autoencoder(nn.Module):
    """A library user's module, with dropout, running statistics, global noise and a `sample` method."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(16, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.decoder = nn.Sequential(nn.Linear(8, 16), nn.Sigmoid(), nn.Unflatten(1, (1, 4, 4)))

    def forward(self, batch):
        error = self.decoder(self.encoder(batch + 0.1 * torch.randn_like(batch))) - batch
        return {"loss": error.square().mean(), "absolute": error.abs().mean()}

    def sample(self, batch_size):
        return self.decoder(torch.randn(batch_size, 8))


class Denoiser(nn.Module):
    """A library user's network for `Diffusion`, with dropout and running statistics."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv2d(3, 8, 3, padding=1, bias=False)
        self.rest = nn.Sequential(nn.BatchNorm2d(8), nn.SiLU(), nn.Dropout(0.1), nn.Conv2d(8, 3, 1))

    def forward(self, x, t):
        return self.rest(self.first(x) + t[:, None, None, None] / 1000)


def _diffusion_trainer(out, stop):
    images = Images("pictures", flip=True, held_out=0.25)
    model = Diffusion(Denoiser(), images, sample_steps=4)
    options = {"batch_size": 4, "save_every": PAUSE, "num_samples": 2, "threads": 1}
    return Trainer(model, images, out=out, steps=END, stop_at_step=stop, **options)


def _own_trainer(out, stop):
    torch.manual_seed(0)
    model = Autoencoder()
    images = torch.arange(160.0).sin().square().reshape(10, 1, 4, 4)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
    return Trainer(
        model,
        DataLoader(images, 4, shuffle=True),
        out=out,
        optimizer=optimizer,
        scheduler=torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5),
        validation=[images],
        steps=END,
        save_every=PAUSE,
        num_samples=2,
        threads=1,
        stop_at_step=stop,
    )


def run_training(case, flags):
    if LOSS_NETWORK in COMMANDS[case]:
        write_loss_network(LOSS_NETWORK)
    with patch("ddpm_trainer.models.perceptual.has_native_bf16", lambda device: False):  # so that all CPUs agree
        assert main(shlex.split(f"train {flags}")) == 0


def train(case, out, stop=END):
    if case == OWN_MODULE:
        _own_trainer(out, stop).train()
    elif case == OWN_NETWORK:
        _diffusion_trainer(out, stop).train()
    else:
        run_training(case, f"{_COMMON} {COMMANDS[case]} --out {out} --stop-at-step {stop}")


def sample(case, out):
    """[1, channels, height, width] in 0..1, from the run's newest checkpoint."""
    if case != OWN_MODULE:
        network = Denoiser() if case == OWN_NETWORK else None
        return load(out, network=network).sample(**SAMPLE_OPTIONS.get(case, {})).numpy()
    trainer = _own_trainer(out, END)
    with trainer.ema_weights():
        torch.manual_seed(0)
        return trainer.model.sample(1).numpy()
