"""Settings of `export`."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator

from ddpm_trainer.config.section import Needs, PathText, Section
from ddpm_trainer.errors import did_you_mean

_FOR_THE_WEB = Needs("format", ("web",))

# From huggingface.co/docs/hub/repositories-licenses, without those of particular language models.
_HUB_LICENCES = """
    afl-3.0 agpl-3.0 apache-2.0 apple-amlr apple-ascl artistic-2.0 bigcode-openrail-m bigscience-bloom-rail-1.0
    bigscience-openrail-m bsd bsd-2-clause bsd-3-clause bsd-3-clause-clear bsl-1.0 c-uda cc cc-by-2.0 cc-by-2.5
    cc-by-3.0 cc-by-4.0 cc-by-nc-2.0 cc-by-nc-3.0 cc-by-nc-4.0 cc-by-nc-nd-3.0 cc-by-nc-nd-4.0 cc-by-nc-sa-2.0
    cc-by-nc-sa-3.0 cc-by-nc-sa-4.0 cc-by-nd-4.0 cc-by-sa-3.0 cc-by-sa-4.0 cc0-1.0 cdla-permissive-1.0
    cdla-permissive-2.0 cdla-sharing-1.0 creativeml-openrail-m deepfloyd-if-license ecl-2.0 epl-1.0 epl-2.0 etalab-2.0
    eupl-1.1 fair-noncommercial-research-license gfdl gpl gpl-2.0 gpl-3.0 h-research intel-research isc lgpl lgpl-2.1
    lgpl-3.0 lgpl-lr lppl-1.3c mit mpl-2.0 ms-pl ncsa odbl odc-by ofl-1.1 openmdw-1.0 openrail openrail++ osl-3.0 other
    pddl postgresql unknown unlicense wtfpl zlib
"""


def hub_licence(text: str) -> str:
    """Return the Hub's identifier of a licence as people write it, such as "CC BY 4.0". An upload takes no other."""
    known = _HUB_LICENCES.split()
    name = "-".join(re.findall(r"[^\s_-]+", text.lower()))
    if name not in known:
        raise ValueError(f"the Hub has no such licence.{did_you_mean(name, known)} For one of your own, give other")
    return name


class ExportOptions(Section):
    """The export"""

    run: PathText = ""
    out: PathText | None = None
    """A new or empty folder."""
    format: Literal["safetensors", "diffusers", "lora", "kohya", "onnx", "web"] = "safetensors"
    """safetensors is for ddpm_trainer.load. diffusers is a stock pipeline, with any LoRA merged. lora is the adapter
    alone, and kohya the same in one file for ComfyUI and A1111. onnx is the whole sampler of one of our networks.
    web is a page that samples in a browser."""
    offline: Annotated[bool, _FOR_THE_WEB] = False
    """Download the page's runtime into the folder, so that the page needs no network."""
    runtime_from: Annotated[PathText | None, _FOR_THE_WEB] = None
    """The same without a download: copy it from this folder of the npm package onnxruntime-web."""
    allow_copies: bool = False
    """Export a model that was seen to copy its training images, or that cannot be checked. Its card says so."""


class CardOptions(Section):
    """The model card"""

    title: str = "A diffusion model"
    """Its heading."""
    credit: str | None = None
    """A sentence on whose the training images are."""
    license: Annotated[str, AfterValidator(hub_licence)] | None = None
    """The model's licence by its identifier on the Hub, such as mit or cc-by-4.0. For one of your own, give other."""
    pictures: bool | None = None
    """Show the run's grid even if it has real images and inputs, as an image-to-image model's has, or was drawn from
    the data's captions. Default: only samples that owe nothing to a particular example."""
