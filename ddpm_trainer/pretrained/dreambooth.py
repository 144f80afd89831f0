"""The data of a text-to-image run: captions, or DreamBooth's instance prompt and class images."""

from collections.abc import Callable

import torch

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.section import Values, select
from ddpm_trainer.core.batch import Batch, Stream
from ddpm_trainer.core.randomness import Purpose, root_key
from ddpm_trainer.data.dataset import Dataset, open_dataset
from ddpm_trainer.errors import TrainerError

_PREVIEWS = 4


class WithClassImages:
    """Each example brings a class image along, under the label 1. The step's arithmetic counts the pair as one."""

    def __init__(self, instances: Stream, class_images: Stream, class_prompt: str) -> None:
        self._instances, self._class_images, self._prompt = instances, class_images, class_prompt

    def __len__(self) -> int:
        return len(self._instances)

    def batch_at(self, seed: int, step: int, positions: range, batch_size: int, device: torch.device) -> Batch:
        own = self._instances.batch_at(seed, step, positions, batch_size, device)
        prior = self._class_images.batch_at(root_key(seed, Purpose.PRIOR), step, positions, batch_size, device)
        return own._replace(
            images=torch.cat([own.images, prior.images]),
            labels=torch.cat([own.labels, torch.ones_like(prior.labels)]),
            captions=own.captions + [self._prompt] * len(positions),
            keys=torch.cat([own.keys, prior.keys]),
            positions=own.positions.repeat(2),
        )


def prepare_text_data(
    dataset: Dataset, values: Values, keep: bool, warn: Callable[[str], None]
) -> tuple[Stream, Values]:
    """The stream, and the settings that follow from the data."""
    examples = dataset.stream.examples
    captions = examples.captions(examples.rows) if examples.with_captions else [values["instance_prompt"]]
    if not any(captions):
        raise TrainerError("The images have no captions. Add .txt files or a metadata.csv, or give --instance-prompt.")
    if not all(captions):
        warn(f"{captions.count(''):,} image(s) have no caption, and train with an empty prompt")
    previews = values.get("preview_prompts") or list(dict.fromkeys(filter(None, captions)))[:_PREVIEWS]
    settings: Values = {"preview_prompts": previews}
    if not values.keys() & {"class_data", "class_prompt", "prior_weight"}:
        return dataset.stream, settings
    if not values.keys() >= {"class_data", "class_prompt"}:
        raise TrainerError("Prior preservation needs both --class-data and --class-prompt.")
    reading = ReadingOptions(**select(values, ReadingOptions) | {"data": values["class_data"]})
    prior = open_dataset(reading, UsageOptions(flip=values["flip"], held_out=0), False, keep, warn)
    settings |= {"class_data": prior.settings["data"], "class_fingerprint": prior.settings["fingerprint"]}
    settings["prior_weight"] = values.get("prior_weight", 1.0)
    return WithClassImages(dataset.stream, prior.stream, values["class_prompt"]), settings
