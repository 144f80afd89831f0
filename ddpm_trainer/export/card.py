"""The model card: the README.md of an export, in the form that the Hugging Face Hub shows. card.md is its template."""

import html
import json
import re
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from ddpm_trainer.config.export import CardOptions
from ddpm_trainer.config.model import ModelSpec
from ddpm_trainer.config.scores import FEWEST_TO_TRUST
from ddpm_trainer.core.console import duration
from ddpm_trainer.core.images import save_png
from ddpm_trainer.core.locations import HUB_DATASET_PREFIX, TORCHVISION_DATASETS, is_hub_model, split_revision
from ddpm_trainer.core.text import encode_text
from ddpm_trainer.pretrained.export import base_name
from ddpm_trainer.storage.standing import COPYING_SHARE
from ddpm_trainer.storage.summary import Summary

_PICTURE_NAME = "samples.png"
_SCORES = {
    "psnr": "PSNR",
    "ssim": "SSIM",
    "frechet": "Frechet distance",
    "kid": "Kernel distance (KID)",
    "precision": "Precision",
    "recall": "Recall",
}
_OWN_REFERENCES = ("training images", "held-out images")  # any other is a path
_BUNDLED_CREDIT = (
    "The training images are from Zalando Research's Fashion-MNIST (github.com/zalandoresearch/fashion-mnist), "
    "under the MIT licence."
)


@dataclass(frozen=True)
class CopyNote:
    """What is known of a model's copying."""

    share: float | None = None
    """Of the samples. None if there has been no check."""
    samples: int | None = None
    """How many the export has checked. None if the share is from training or from `evaluate`."""
    searched_the_bases: bool = False
    """Whether the images of every model that it was fine-tuned from were searched too."""
    in_mixture: int | None = 0
    """How many images its mixture holds. None if it may hold some."""

    @property
    def is_copying(self) -> bool:
        return (self.share or 0) >= COPYING_SHARE


@dataclass(frozen=True)
class Card:
    """What a card says besides the model's spec and the code that loads it."""

    options: CardOptions
    provenance: str
    """A sentence on which weights these are."""
    training: Summary | None
    """Of the checkpoint, with only those measurements that are true of these very weights."""
    copies: CopyNote
    picture: Image.Image | None = None

    @property
    def credit(self) -> list[str]:
        """The sentences on whose the training images are."""
        is_bundled = self.training and not _data_location(self.training)
        return [*filter(None, [self.options.credit, _BUNDLED_CREDIT if is_bundled else None])]


def write_card(card: Card, spec: ModelSpec, kind: str, snippet: str, folder: Path) -> None:
    """Write README.md and its picture. Every text of the user's stays text."""
    templates = Environment(
        loader=PackageLoader("ddpm_trainer", "export"), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"plain": _as_plain_markdown, "quoted": json.dumps}
    training, data = card.training, _data_location(card.training)
    longest_fence = max(map(len, re.findall("`+", snippet)), default=0)
    text = templates.get_template("card.md").render(
        card=card,
        spec=spec,
        kind=kind,
        snippet=snippet,
        fence="`" * max(3, longest_fence + 1),
        picture=_PICTURE_NAME if card.picture else None,
        base=base_name(spec),
        base_is_on_the_hub=spec.base is not None and is_hub_model(spec.base.base),
        hub_dataset=_hub_dataset(data),
        lost_guidance=_lost_domain_guidance(training, spec, kind),
        facts=_facts(training) if training else {},
        scores=_scores(training) if training else {},
    )
    (folder / "README.md").write_bytes(encode_text(text))
    if card.picture:
        save_png(card.picture, folder / _PICTURE_NAME)


def _lost_domain_guidance(training: Summary | None, spec: ModelSpec, kind: str) -> float | None:
    """Return the run's domain guidance if the export has none. That takes our sampler, and adapters left unmerged."""
    weight = training.settings.get("domain_guidance", 1) if training else 1
    return None if weight == 1 or (kind == "safetensors" and spec.lora) else weight


def _data_location(training: Summary | None) -> str:
    return training.settings.get("data", "") if training else ""


def _hub_dataset(data: str) -> str | None:
    """Return the name of a data set on the Hub. `hf:` also takes a folder on this machine, whose path is private."""
    name = split_revision(data.removeprefix(HUB_DATASET_PREFIX))[0]
    return name if data.startswith(HUB_DATASET_PREFIX) and is_hub_model(name) else None


def _facts(training: Summary) -> dict[str, str]:
    """Return the table of the training. Only public data is named."""
    settings, data = training.settings, _data_location(training)
    is_public = _hub_dataset(data) or data in TORCHVISION_DATASETS
    name = data if is_public else "a local data set" if data else "a sample of Fashion-MNIST"
    facts = {
        "Data": name if training.images is None else f"{training.images:,} images from {name}",
        "Steps": f"{training.step:,} of {training.total_steps:,}, with {settings.get('batch_size')} images in each",
        "Training time": training.seconds and duration(training.seconds),
        "Trained parameters": f"{training.parameters:,}",
        "Optimizer": f"{settings.get('optimizer')}, at a peak learning rate of {settings.get('lr', 0):.3g}",
    }
    return {title: text for title, text in facts.items() if text}


def _scores(training: Summary) -> dict[str, str]:
    scores = training.scores
    measured = {"Held-out loss": training.held_out.get("val/loss")}
    measured |= {title: scores.get(key) for key, title in _SCORES.items()}
    table = {title: f"{value:.4g}" for title, value in measured.items() if value is not None}
    if scores:
        reference = scores.get("reference") if scores.get("reference") in _OWN_REFERENCES else "another set"
        features = Path(str(scores.get("features"))).name
        table["Method"] = (
            f"{scores.get('samples')} samples by {scores.get('sampler')} in {scores.get('sample_steps')} steps at "
            f"guidance {scores.get('guidance')}, against {scores.get('reference_images')} real images ({reference}), "
            f"in the features of {features}"
        )
        if min(scores["samples"], scores["reference_images"]) < FEWEST_TO_TRUST:
            table["Method"] += ". With so few images, these scores are mostly chance"
    return table


def _as_plain_markdown(value: object) -> str:
    """Return a user's text on one line, so that Markdown shows it as it is: with no tag, link or end of a cell."""
    line = " ".join(str(value).split())
    return re.sub(r"[\\`*_\[\]|~$#]", r"\\\g<0>", html.escape(line, quote=False))
