"""Count the memory of a LoRA step on the true configurations of the flow transformers. It needs no weights and no GPU.

    python -m benchmarks.base_memory [--rank 16] [--micro-batch 1] [--only NAME]

A step runs through our own model on tensors that have shapes but no values, as a run on a GPU does by default: a base
in bf16 with gradient checkpointing. The count is the most bytes that tensors hold at once, with AdamW's moments, its
temporaries and the EMA. It leaves out CUDA's own context and what its allocator wastes, which add about 1 GB.
"""

import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import new_parser, print_table
from ddpm_trainer.core.batch import Condition
from ddpm_trainer.models.backbones import NoisyImages
from ddpm_trainer.pretrained.families.flow import FlowTransformer
from ddpm_trainer.pretrained.families.flux2 import Flux2Klein
from ddpm_trainer.pretrained.families.sana import Sana
from ddpm_trainer.pretrained.lora import add_lora
from ddpm_trainer.pretrained.pipelines import build_fine_tune, place_denoiser

_COPIES_FOR_THE_UPDATE = 4  # of the adapters: two moments, the optimizer's temporaries and the EMA


class Base(NamedTuple):
    """A model as its config.json has it, where that differs from the defaults of diffusers' classes."""

    family: type[FlowTransformer]
    transformer: str
    config: dict[str, Any]
    vae: str
    text_width: int
    side: int


_KLEIN = {"num_layers": 5, "num_single_layers": 20, "num_attention_heads": 24, "joint_attention_dim": 7680}
_SANA = {"num_layers": 28, "num_attention_heads": 36, "cross_attention_dim": 1152, "sample_size": 16}
_SANA |= {"num_cross_attention_heads": 16, "cross_attention_head_dim": 72}
BASES = {
    "FLUX.2 klein 4B": Base(
        Flux2Klein, "Flux2Transformer2DModel", _KLEIN | {"guidance_embeds": False}, "AutoencoderKLFlux2", 7680, 1024
    ),
    "Sana 600M": Base(Sana, "SanaTransformer2DModel", _SANA, "AutoencoderDC", 2304, 512),
}


class Peak(TorchDispatchMode):
    """The most bytes held at once by the tensors that are made inside it, beside those that are `held` before."""

    def __init__(self, held: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self._now = self.bytes = 0
        for tensor in held:
            self._note(tensor)

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        results = function(*arguments, **(keywords or {}))
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor):
                self._note(result)
        return results

    def _note(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._sizes:
            self._sizes[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._forget, id(storage))
            self._now += storage.nbytes()
            self.bytes = max(self.bytes, self._now)

    def _forget(self, key: int) -> None:
        self._now -= self._sizes.pop(key)


def count(base: Base, rank: int, micro_batch: int) -> tuple[int, int]:
    """Return the bytes of the weights, and those of a step at its peak."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    with torch.device("meta"):
        vae = getattr(diffusers, base.vae)()
        parts = {"transformer": getattr(diffusers, base.transformer)(**base.config), "vae": vae, "scheduler": scheduler}
        pipeline = getattr(diffusers, base.family.class_names[0])(text_encoder=None, tokenizer=None, **parts)
        family = base.family(pipeline, "", Path())
        lora = {"base": "base", "base_fingerprint": "none", "lora_rank": rank, "activation_checkpointing": True}
        spec = family.spec().but(image_size=base.side, cache_latents=True, **lora)
        model = build_fine_tune(family, spec)
        assert spec.lora
        add_lora(model, spec.lora)
        place_denoiser(family, spec, torch.bfloat16, torch.float32, torch.device("meta"))

    with FakeTensorMode():
        # Autocast and fused attention pass over the meta device, so its tensors give way to fake ones of a CPU.
        for module in model.modules():
            for name, each in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(torch.empty(each.shape, dtype=each.dtype), each.requires_grad))
        weights = list(model.train().parameters())
        trained = [each for each in weights if each.requires_grad]
        with Peak([*weights, *(torch.empty_like(each) for each in _COPIES_FOR_THE_UPDATE * trained)]) as peak:
            for _ in range(2):  # the second has the first one's gradient beside it
                noisy, time = torch.empty(micro_batch, *model.noise_shape), torch.empty(micro_batch)
                text = torch.empty(micro_batch, family.token_limit, base.text_width)
                condition = Condition(text_embeddings=text, text_mask=torch.empty(text.shape[:2]))
                model.backbone.predict(NoisyImages(noisy, time, noisy, time), condition).square().mean().backward()
    return sum(each.nbytes for each in weights), peak.bytes


def main(arguments: Sequence[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--micro-batch", type=int, default=1)
    parser.add_argument("--only", choices=BASES)
    options = parser.parse_args(arguments)
    chosen = {name: base for name, base in BASES.items() if options.only in (None, name)}
    rows = (
        [name, f"{base.side} px", *(f"{size / 1e9:.2f} GB" for size in count(base, options.rank, options.micro_batch))]
        for name, base in chosen.items()
    )
    print_table(["Base", "Size", "Weights", "A step"], rows)


if __name__ == "__main__":
    main()
