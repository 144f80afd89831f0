"""The defaults that suit a run's data, its device and its budget. docs/speed.md has what they rest on."""

import math
from bisect import bisect

from ddpm_trainer.config.networks import NetworkSettings
from ddpm_trainer.config.section import Values, select
from ddpm_trainer.data.dataset import Dataset
from ddpm_trainer.models.diffusion_model import DiffusionModel
from ddpm_trainer.training.schedule import default_steps, steps_in_epoch

_BUNDLED_STEPS = 1000  # about two minutes on two cores

# A budget is 0, 1 or 2: about 1, 4, and 16 or more minutes on two cores. These are the bounds between them.
_MINUTES, _EXAMPLES = (2.5, 9), (100_000, 400_000)

# A barely trained network leaves grain, which these remove. They would cost a well trained one some detail.
_SHORT_RUN_LOSS = [
    {"huber_delta": 0.1, "final_noise": 0.1},
    {"huber_delta": 0.2, "final_noise": 0.1},
    {"huber_delta": 0.3, "final_noise": 0.08},
]


def for_a_new_model(values: Values, dataset: Dataset, on_cpu: bool) -> Values:
    """To go under `values`, which have the data's settings too."""
    budget, side = _budget(values, dataset), math.sqrt(math.prod(values["image_size"]))
    asked = NetworkSettings(**select(values, NetworkSettings))
    defaults = asked.completed(side, on_cpu, budget, values["channels"]).stored()
    if asked.network == "unet":
        defaults["mixture_clusters"] = default_components(len(dataset.stream.examples.distinct), side)
        defaults["mixture_first"] = bool((defaults | values)["mixture_clusters"])
        if values.get("objective", "flow") == "flow":
            defaults |= {"clamp_loss": True} | (_SHORT_RUN_LOSS[budget] if on_cpu else {})
    return defaults


def for_the_loop(model: DiffusionModel, dataset: Dataset, on_cpu: bool) -> tuple[Values, float]:
    """With the factor on the optimizer's usual rate."""
    settings = model.settings
    if "network" not in settings:
        previews = max(4, len(settings.get("preview_prompts", ())))
        return {"num_samples": previews, "batch_size": 4}, 1.0 if "lora_rank" in settings else 1 / 30
    defaults: Values = {"num_samples": 8 * min(len(model.classes), 10)} if len(model.classes) > 3 else {}
    defaults["batch_size"] = _batch_size(dataset, on_cpu)
    scale = 6 * 64 / max(64, *settings["widths"])  # wider layers sum more inputs, and need smaller steps
    if "base" in settings:
        return defaults, 1.0 if "lora_rank" in settings else scale / 6
    return defaults | _length(dataset) | {"optimizer": "muon"}, scale


def default_components(examples: int, side: float) -> int:
    """None for large images, of which a basis of a bearable size says little."""
    return min(1024, examples // 16) if examples >= 128 and side <= 128 else 0


def _length(dataset: Dataset) -> Values:
    return {} if "data" in dataset.settings else {"steps": _BUNDLED_STEPS}


def _batch_size(dataset: Dataset, on_cpu: bool) -> int:
    examples, pixels = len(dataset.stream), math.prod(dataset.settings["image_size"])
    # With small images a GPU waits for Python to launch its kernels, so more of them come almost free.
    if not on_cpu and pixels <= 32**2 and examples >= 5000:
        return 256
    return 64 if examples >= 1000 else 32


def _budget(values: Values, dataset: Dataset) -> int:
    """From the length as it is asked for, and never from a timing, so that a command always builds one network."""
    if "minutes" in values:
        return bisect(_MINUTES, values["minutes"])
    batch_size = values.get("batch_size") or _batch_size(dataset, on_cpu=True)
    epoch = values.get("epoch_length") or steps_in_epoch(len(dataset.stream), batch_size)
    steps = sum(each.get("steps", 0) + each.get("epochs", 0) * epoch for each in values.get("phases") or [values])
    return bisect(_EXAMPLES, batch_size * (steps or _length(dataset).get("steps") or default_steps(epoch)))
