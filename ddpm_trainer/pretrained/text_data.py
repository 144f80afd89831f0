"""The data of a text-to-image run: its buckets, its captions, any masks, and any class images.

Those are DreamBooth's prior preservation (Ruiz et al., 2022, arXiv 2208.12242).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from ddpm_trainer.config.conditioning import TextOptions
from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.core.batch import Batch, Condition, Prior, Stream
from ddpm_trainer.core.randomness import Purpose, root_key
from ddpm_trainer.core.text import hash_of
from ddpm_trainer.data.buckets import NOTICEABLY_ENLARGED, split_by_bucket
from ddpm_trainer.data.captioned import Captioned, CaptionedStream, RepeatFolder, check_repeats, repeat_folder_of
from ddpm_trainer.data.captions import PLACEHOLDER, choices_of
from ddpm_trainer.data.dataset import DataReader, Dataset
from ddpm_trainer.data.images.bucket_sizes import Size
from ddpm_trainer.data.kohya_project import Project, Subsets
from ddpm_trainer.data.loss_masks import LossMasks, check_masks
from ddpm_trainer.data.stream import Examples
from ddpm_trainer.errors import TrainerError

_PRIOR_KEYS = {"class_data", "class_prompt", "prior_weight"}


class WithClassImages:
    """A stream in which each example brings a class image along. The step's arithmetic counts the pair as one."""

    def __init__(self, instances: CaptionedStream, class_images: Mapping[Size, Stream], prior_weight: float) -> None:
        """There are `class_images` at each size that the instances have."""
        self._instances = instances
        self._class_images = class_images
        self._prior_weight = prior_weight

    def __len__(self) -> int:
        return len(self._instances)

    def epoch_length(self, batch_size: int) -> int:
        return self._instances.epoch_length(batch_size)

    def batch_at(self, seed: int, step: int, positions: range, batch_size: int, device: torch.device) -> Batch:
        own = self._instances.batch_at(seed, step, positions, batch_size, device)
        count, _, height, width = own.images.shape
        class_images = self._class_images[height, width]
        prior = class_images.batch_at(root_key(seed, Purpose.PRIOR), step, positions, batch_size, device)
        precomputed = [batch.precomputed for batch in (own, prior) if batch.precomputed is not None]
        weights = own.loss_weights
        return Batch(
            images=torch.cat([own.images, prior.images]),
            condition=Condition.join([own.condition, prior.condition]),
            keys=torch.cat([own.keys, prior.keys]),
            positions=own.positions.repeat(2),
            global_size=batch_size,
            prior=Prior(rows=torch.arange(2 * count, device=device) >= count, weight=self._prior_weight),
            precomputed=torch.cat(precomputed) if precomputed else None,
            loss_weights=None if weights is None else torch.cat([weights, torch.ones_like(weights)]),
        )


@dataclass(frozen=True)
class TextData:
    """Each set of images is a list of buckets. Without --buckets there is one, of --image-size."""

    options: TextOptions
    """As given, with what was found in the captions and the class images."""
    augmentation: UsageOptions
    training: Sequence[Captioned]
    held_out: Sequence[Captioned]
    class_images: Sequence[Captioned]
    """All of them, at the size of each of the training set's buckets."""

    @property
    def stream(self) -> Stream:
        text = self.options
        kept_tags = max(text.keep_tags, int(text.trigger_word is not None)) if text.shuffle_tags else None
        stream = CaptionedStream(self.training, self.augmentation, kept_tags, text.unmasked_weight)
        if not self.class_images:
            return stream
        unshifted = self.augmentation.but(shift=0)
        by_size = {bucket.size: CaptionedStream([bucket], unshifted) for bucket in self.class_images}
        return WithClassImages(stream, by_size, text.prior_weight)

    @property
    def captions(self) -> list[str]:
        """Every different caption, in alphabetical order."""
        buckets = (*self.training, *self.held_out, *self.class_images)
        return sorted({caption for bucket in buckets for caption in bucket.captions})


def read_text_data(
    dataset: Dataset, text: TextOptions, reading: ReadingOptions, reader: DataReader, project: Project | None = None
) -> TextData:
    """Return a data set as a text-to-image run sees it, and warn of what its owner may not expect."""

    def captioned(examples: Examples) -> Captioned:
        folders = [RepeatFolder(1, "")] * len(examples)
        if text.folder_repeats:
            is_of_project = project and examples.store.folder == dataset.training.store.folder  # and not of --val-data
            folders = _folders_of(examples, dataset, project.subject if project and is_of_project else None)
            for folder, name in zip(folders, examples.names(), strict=True):
                check_repeats(folder, name)
        return _captioned(examples, text, folders, reading.fit)

    def in_buckets(examples: Examples) -> list[Captioned]:
        return list(map(captioned, split_by_bucket(examples) if text.buckets else [examples]))

    everything = captioned(dataset.training)
    _check_captions(everything, text, reader.warn)
    training = in_buckets(dataset.training)
    _warn_of_enlarging(training, "image(s)", reader.warn)
    held_out = in_buckets(dataset.held_out) if dataset.held_out else []

    found = text.with_previews_from([choices[0].plain for choices in everything.choices])
    if text.folder_repeats:
        found = found.but(repeats_fingerprint=hash_of((everything.repeats, everything.captions)))
    data = TextData(found, dataset.spec.usage, training, held_out, class_images=())
    if text.loss_mask:
        data = _with_masks(data, LossMasks(dataset.spec.reading, reader), reader.warn)
    if _PRIOR_KEYS & text.model_fields_set:
        subsets = project.regularisation if project else None
        subsets = subsets if subsets and subsets.location == text.class_data else None
        return _with_class_images(data, reading.but(channels=dataset.spec.reading.channels), reader, subsets)
    return data


def _folders_of(examples: Examples, dataset: Dataset, subsets: Subsets | None) -> list[RepeatFolder]:
    """Return what a project, or else the name of its folder, says of each image."""
    if subsets:
        return list(map(subsets.folder_of, examples.names()))
    own_folder = Path(dataset.spec.reading.data or "").name  # --data may be such a folder itself
    return [repeat_folder_of(f"{own_folder}/{name}") or RepeatFolder(1, "") for name in examples.names()]


def _captioned(examples: Examples, text: TextOptions, folders: Sequence[RepeatFolder], fit: str) -> Captioned:
    pairs = zip(examples.captions(examples.rows), folders, strict=True)
    choices = [choices_of(caption or folder.caption, text) for caption, folder in pairs]
    # A GPU has no room to spare beside such a model, and a step is too slow to wait for its data.
    return Captioned(examples.kept_on_the_host(), choices, [folder.repeats for folder in folders], fit)


def _check_captions(data: Captioned, text: TextOptions, warn: Callable[[str], None]) -> None:
    in_repeat_folders = [name for name in data.examples.names() if repeat_folder_of(name)]
    if in_repeat_folders and not text.folder_repeats:
        warn(f"If the number in {in_repeat_folders[0]} is how often to repeat that folder, give --folder-repeats.")
    if not any(data.captions):
        raise TrainerError(
            "The images have no captions. Add .txt files or metadata.csv, or give --trigger-word or --instance-prompt."
        )
    if text.caption_marks and any(map(PLACEHOLDER.search, data.captions)):
        raise TrainerError("Some captions have [trigger] in them. Give --trigger-word, with the word that goes there.")
    if not all(data.captions):
        warn(f"{data.captions.count(''):,} image(s) have no caption, and train with an empty prompt")


def _warn_of_enlarging(buckets: Sequence[Captioned], what: str, warn: Callable[[str], None]) -> None:
    enlarged = [
        (scale, name)
        for bucket in buckets
        for scale, name in zip(bucket.scales, bucket.examples.names(), strict=True)
        if scale > NOTICEABLY_ENLARGED
    ]
    if enlarged:
        scale, name = max(enlarged)
        warn(
            f"{len(enlarged):,} {what} are enlarged, {name} by {scale:.2f} times, and the model may learn their "
            "blur. Remove them, or give a smaller --image-size."
        )


def _with_masks(data: TextData, masks: LossMasks, warn: Callable[[str], None]) -> TextData:
    of_buckets = [masks.of(bucket.examples.names(), bucket.size) for bucket in data.training]
    names = [name for bucket in data.training for name in bucket.examples.names()]
    check_masks(of_buckets, names, warn)
    training = [replace(bucket, masks=own) for bucket, own in zip(data.training, of_buckets, strict=True)]
    return replace(data, training=training, options=data.options.but(masks_fingerprint=masks.fingerprint(names)))


def _with_class_images(
    data: TextData, reading: ReadingOptions, reader: DataReader, subsets: Subsets | None
) -> TextData:
    """Return the data with class images. Without --class-prompt they have their own captions, or their folders'."""
    text = data.options
    advice = "Prior preservation needs both --class-data and --class-prompt, unless each class image has a caption."
    if text.class_data is None:
        raise TrainerError(advice)
    reader = replace(reader, warn=cache(reader.warn), buckets=())  # each size would give the same warnings
    of_class = TextOptions(instance_prompt=text.class_prompt, caption_marks=text.caption_marks)
    class_images = []
    for bucket in data.training:
        at_its_size = reading.for_other_images().model_copy(
            update={"data": text.class_data, "image_size": bucket.size, "group_by": None}
        )
        role, with_captions = f"class images at {bucket.size}", text.class_prompt is None
        prior = reader.dataset(at_its_size, UsageOptions(held_out=0), with_captions=with_captions, role=role)
        folders = _folders_of(prior.training, prior, subsets)
        folders = [RepeatFolder(1, folder.caption if with_captions else "") for folder in folders]
        class_images.append(_captioned(prior.training, of_class, folders, reading.fit))
        if with_captions and not all(class_images[-1].captions):
            raise TrainerError(advice)
    _warn_of_enlarging([max(class_images, key=lambda bucket: bucket.scales.max())], "class image(s)", reader.warn)
    found = {"class_data": prior.spec.reading.data, "class_fingerprint": prior.spec.usage.fingerprint}
    return replace(data, options=text.model_copy(update=found), class_images=class_images)
