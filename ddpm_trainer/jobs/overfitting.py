"""--augment auto: warps whose probability follows a measured sign of overfitting.

The control is that of StyleGAN2-ADA (Karras et al., 2020, arXiv 2006.06676, section 3). A GAN's critic is what
overfits, and here it is the denoiser, so the sign is how much worse it does on held-out images than on training ones.
"""

import math

import numpy as np
import torch

from ddpm_trainer.core.batch import Batch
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
_EXAMPLES = 32  # of each side


class WarpRegulator(Callback):
    """Steers the warps before some steps, on every process, and shows its state at milestones.

    It adds that state to the model, and so to checkpoints.
    """

    def __init__(self, model: DiffusionModel, dataset: Dataset, distributed: Distributed) -> None:
        self._model = model
        self._control = model.warp_control = WarpControl().to(model.device)
        self._sides = [dataset.training, dataset.held_out] if dataset.held_out else []
        self._distributed = distributed

    def announce(self, run: Run) -> None:
        if not self._sides and run.context.options.is_given("augment"):
            warn("--augment auto measures by held-out images, and there are none. Give --held-out, or a probability.")

    def before_step(self, step: int) -> None:
        if self._sides and (step - 1) % INTERVAL == 0:
            steer(self._control, self._distributed.on_main(self._log_ratio))

    def measure(self, run: Run) -> dict[str, float]:
        if not self._sides:
            return {}
        return {"overfitting": float(self._control.overfitting), "augment": float(self._control.probability)}

    @torch.no_grad()
    def _log_ratio(self) -> float:
        """Return log(held-out loss / training loss), of the live weights, with the same noise on both sides."""
        self._model.eval()
        with eagerly():
            of_training, of_held_out = (self._model(self._probe(side))["loss"] for side in self._sides)
        self._model.train()
        return float((of_held_out / of_training).log())

    def _probe(self, examples: Examples) -> Batch:
        """Return the same batch each time. Few held-out images take turns, so that they meet every noise level."""
        indices, key = np.arange(_EXAMPLES) % len(examples), root_key(0, Purpose.HELD_OUT)
        return examples.batch(indices, key, range(_EXAMPLES), _EXAMPLES, self._model.device)


def steer(control: WarpControl, log_ratio: float) -> None:
    """Move the probability of warps by one measurement.

    One side's images are harder than the other's by chance, so overfitting is the rise from the lowest ratio so far.
    """
    if math.isfinite(log_ratio):  # if not, the run is about to be stopped as diverged
        control.lowest_log_ratio.clamp_(max=log_ratio)
        control.overfitting.copy_(log_ratio - control.lowest_log_ratio)
        control.probability.add_(_GAIN * (control.overfitting - TOLERATED)).clamp_(0, MOST_PROBABILITY)
