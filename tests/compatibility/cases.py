"""The runs in tests/fixtures/release-N: one for each kind of model and optimizer, paused half-way.

This uses only commands and public names, so that any release can run it. In a copy of a fixture folder,
`python cases.py` takes every run to its end and keeps one sample of each, with whichever release is on the path.
"""

import shlex
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from ddpm_trainer import Trainer, load
from ddpm_trainer.cli.main import main

PAUSE, END = 3, 6

_COMMON = "--data pictures --batch-size 4 --save-every 3 --num-samples 2 --sample-steps 4 --threads 1"
_STEPS = f"--steps {END}"
_UNET = "--widths 8,8 --depth 1"
_DREAMBOOTH = "--instance-prompt 'a sks dog' --class-data pictures/odd --class-prompt 'a dog' --prior-weight 0.5"

COMMANDS = {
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
OWN_MODULE = "own-module"
CASES = [*COMMANDS, OWN_MODULE]

_SAMPLE_OPTIONS = {
    "classes": {"label": "odd", "guidance": 2.0},
    "captions": {"prompt": "an odd one"},
    "dreambooth": {"prompt": "a sks dog"},
}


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


def train(case, out, stop=END):
    if case == OWN_MODULE:
        _own_trainer(out, stop).train()
    else:
        assert main(shlex.split(f"train {_COMMON} {COMMANDS[case]} --out {out} --stop-at-step {stop}")) == 0


def sample(case, out):
    """[1, channels, height, width] in 0..1, from the run's newest checkpoint."""
    if case != OWN_MODULE:
        return load(out).sample(**_SAMPLE_OPTIONS.get(case, {})).numpy()
    trainer = _own_trainer(out, END)
    with trainer.ema_weights():
        torch.manual_seed(0)
        return trainer.model.sample(1).numpy()


def finish(case):
    out = Path("runs", case)
    train(case, out)
    np.save(out / "sample.npy", sample(case, out))


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in CASES:
        finish(name)
