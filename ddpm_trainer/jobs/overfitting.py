"""--augment auto: warps whose probability follows a measured sign of overfitting.

The control is that of StyleGAN2-ADA (Karras et al., 2020, arXiv 2006.06676, section 3). A GAN's critic is what
overfits, and here it is the denoiser, so the sign is how much worse it does on held-out images than on training ones.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ddpm_trainer.core.console import warn
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.randomness import Purpose, root_key
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.data.warps import WarpControl
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.training.callbacks.base import Callback
from ddpm_trainer.training.ema import eagerly
from ddpm_trainer.training.run import Run

INTERVAL = 100
"""Steps between measurements. It is no setting, and has nothing to do with milestones, which must not change a run."""

TOLERATED = 0.2
"""The overfitting that the warps steer toward. They blur, so below it they fall away."""

MOST_PROBABILITY = 0.3  # at which one example in eight is still unwarped

_GAIN = 0.5  # the change of the probability at one measurement, for each unit of overfitting beyond the tolerated
_EXAMPLES, _AT_ONCE = 32, 8  # of each side
_ID_DIGITS = 6  # hexadecimal ones, which a float32 holds exactly


class WarpRegulator(Callback):
    """Steers the warps before some steps, on every process, and shows its state at milestones.

    It adds that state to the model, and so to checkpoints.
    """

    def __init__(self, model: DiffusionModel, dataset: Dataset, distributed: Distributed) -> None:
        self._model = model
        self._control = model.warp_control = WarpControl().to(model.device)
        self._sides = [dataset.training, dataset.held_out] if dataset.held_out else []
        self._held_out_id = int((dataset.held_out_fingerprint or "0")[:_ID_DIGITS], 16)
        self._distributed = distributed

    def announce(self, run: Run) -> None:
        if not self._sides and run.context.options.is_given("augment"):
            warn("--augment auto measures by held-out images, and there are none. Give --held-out, or a probability.")

    def before_step(self, step: int) -> None:
        if (step - 1) % INTERVAL:
            return
        if self._sides:
            steer(self._control, self._distributed.on_main(self._log_ratio), self._held_out_id)
        else:  # an earlier launch may have had held-out images
            self._control.probability.zero_()

    def measure(self, run: Run) -> dict[str, float]:
        if not self._sides:
            return {}
        return {"overfitting": float(self._control.overfitting), "augment": float(self._control.probability)}

    @torch.no_grad()
    def _log_ratio(self) -> float:
        """Return log(held-out loss / training loss), of the live weights, with the same noise on both sides."""
        self._model.eval()
        with eagerly():
            of_training, of_held_out = map(self._loss_on, self._sides)
        self._model.train()
        return float((of_held_out / of_training).log())

    def _loss_on(self, examples: Examples) -> Tensor:
        """Return the loss on the same batch each time. Few images take turns, so that they meet every noise level."""
        key, losses = root_key(0, Purpose.HELD_OUT), []
        for first in range(0, _EXAMPLES, _AT_ONCE):
            places = range(first, first + _AT_ONCE)
            batch = examples.batch(np.array(places) % len(examples), key, places, _EXAMPLES, self._model.device)
            losses.append(self._model(batch)["loss"])
        return torch.stack(losses).mean()


def steer(control: WarpControl, log_ratio: float, held_out_id: int) -> None:
    """Move the probability of warps by one measurement.

    One side's images are harder than the other's by chance, so overfitting is the rise from the lowest ratio so far.
    With other held-out images than before, it goes on from where it stood.
    """
    if not math.isfinite(log_ratio):  # the run is about to be stopped as diverged
        return
    if control.held_out_id != held_out_id:
        control.held_out_id.fill_(held_out_id)
        control.lowest_log_ratio.copy_(log_ratio - control.overfitting)
    control.lowest_log_ratio.clamp_(max=log_ratio)
    control.overfitting.copy_(log_ratio - control.lowest_log_ratio)
    control.probability.add_(_GAIN * (control.overfitting - TOLERATED)).clamp_(0, MOST_PROBABILITY)
