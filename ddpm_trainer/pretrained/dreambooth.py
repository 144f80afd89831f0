"""The data of a text-to-image run: captions, or DreamBooth's instance prompt and class images."""

import torch

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.config.text import TextOptions
from ddpm_trainer.core.batch import Batch, Condition, Prior, Stream
from ddpm_trainer.core.randomness import Purpose, root_key
from ddpm_trainer.data.dataset import DataReader, Dataset
from ddpm_trainer.errors import TrainerError

_PRIOR_KEYS = {"class_data", "class_prompt", "prior_weight"}


class WithClassImages:
    """A stream in which each example brings a class image along. The step's arithmetic counts the pair as one."""

    def __init__(self, instances: Stream, class_images: Stream, class_prompt: str, prior_weight: float) -> None:
        self._instances = instances
        self._class_images = class_images
        self._class_prompt = class_prompt
        self._prior_weight = prior_weight

    def __len__(self) -> int:
        return len(self._instances)

    def batch_at(self, seed: int, step: int, positions: range, batch_size: int, device: torch.device) -> Batch:
        own = self._instances.batch_at(seed, step, positions, batch_size, device)
        prior = self._class_images.batch_at(root_key(seed, Purpose.PRIOR), step, positions, batch_size, device)
        count = len(positions)
        return Batch(
            images=torch.cat([own.images, prior.images]),
            condition=Condition.join([own.condition, prior.condition._replace(captions=[self._class_prompt] * count)]),
            keys=torch.cat([own.keys, prior.keys]),
            positions=own.positions.repeat(2),
            global_size=batch_size,
            prior=Prior(rows=torch.arange(2 * count, device=device) >= count, weight=self._prior_weight),
        )


def prepare_text_data(
    dataset: Dataset, text: TextOptions, reading: ReadingOptions, reader: DataReader
) -> tuple[Stream, TextOptions]:
    """Return the stream to train on, and the options completed with what the captions and the class images say."""
    examples = dataset.training
    captions = examples.captions(examples.rows) if text.instance_prompt is None else [text.instance_prompt]
    if not any(captions):
        raise TrainerError("The images have no captions. Add .txt files or a metadata.csv, or give --instance-prompt.")
    if not all(captions):
        reader.warn(f"{captions.count(''):,} image(s) have no caption, and train with an empty prompt")
    text = text.with_previews_from(captions)
    if not _PRIOR_KEYS & text.model_fields_set:
        return dataset.stream, text

    if text.class_data is None or text.class_prompt is None:
        raise TrainerError("Prior preservation needs both --class-data and --class-prompt.")
    image = dataset.spec.image
    like_the_data = {"data": text.class_data, "image_size": image.image_size, "channels": image.channels}
    usage = UsageOptions(flip=dataset.spec.augment.flip, held_out=0)
    prior = reader.dataset(reading.for_other_images().model_copy(update=like_the_data), usage)
    stream = WithClassImages(dataset.stream, prior.stream, text.class_prompt, text.prior_weight)
    found = {"class_data": prior.spec.location, "class_fingerprint": prior.spec.fingerprint}
    return stream, text.model_copy(update=found)
