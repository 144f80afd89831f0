"""Settings of `export`."""

from typing import Literal

from ddpm_trainer.config.section import PathText, Section


class ExportOptions(Section):
    """The export"""

    run: PathText = ""
    out: PathText | None = None
    """A new or empty folder."""
    format: Literal["safetensors", "diffusers", "lora", "kohya", "onnx"] = "safetensors"
    """safetensors is for ddpm_trainer.load. diffusers is a stock pipeline, with any LoRA merged. lora is the adapter
    alone, and kohya the same in one file for ComfyUI and A1111. onnx is the whole sampler of one of our networks."""
    allow_copies: bool = False
    """Export a model that was seen to copy its training images, or that cannot be checked. Its card says so."""


class CardOptions(Section):
    """The model card"""

    title: str = "A diffusion model"
    """Its heading."""
    credit: str | None = None
    """A sentence on whose the training images are."""
    license: str | None = None
    """The model's licence by its identifier on the Hub, such as mit or cc-by-4.0."""
    pictures: bool | None = None
    """Show the run's grid even if it has real images and inputs, as an image-to-image model's has, or was drawn from
    the data's captions. Default: only samples that owe nothing to a particular example."""
