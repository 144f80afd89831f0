from pathlib import Path

import diffusers
import pytest

from ddpm_trainer import load
from ddpm_trainer.pretrained.export import write_kohya
from tests.helpers import succeed
from tests.pretrained import pipelines, stock

LORA = "--lora-rank 2 --lora-alpha 8 --lr 0.02 --train-text-encoder"
EVERY_KIND_OF_LAYER = "to_q,to_out.0,proj_in,proj,conv1,conv2,conv_shortcut,time_emb_proj,conv,v_proj,out_proj,fc1"


@pytest.mark.parametrize("family", pipelines.FAMILIES)
def test_the_stock_pipeline_draws_our_picture_from_the_file(bases, quick, family):
    succeed(f"train --from {bases[family]} {quick} --out run {LORA} --lora-targets {EVERY_KIND_OF_LAYER}")
    write_kohya(load("run"), Path())
    pipeline, ours = diffusers.DiffusionPipeline.from_pretrained(bases[family]), stock.ours(load("run"))
    assert stock.difference(stock.theirs(pipeline), ours) > 0.05
    pipeline.load_lora_weights(".", weight_name="lora.safetensors")
    assert stock.difference(stock.theirs(pipeline), ours) < stock.ROUNDING
