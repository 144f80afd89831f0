import torch

from benchmarks.base_memory import BASES, Peak, count


def test_the_peak_is_of_the_tensors_that_are_alive_together():
    held = torch.empty(10)
    with Peak([held]) as peak:
        for _ in range(3):
            torch.empty(100).view(10, 10).add(1)
    assert peak.bytes == 4 * (10 + 2 * 100)


def test_one_block_of_sana_is_counted_in_bf16_with_activations_beside_it():
    base = BASES["Sana 600M"]
    weights, step = count(base._replace(config=base.config | {"num_layers": 1}), rank=1, micro_batch=1)
    assert 2 * 30e6 < weights < 2 * 40e6 and weights + 256 * 1152 * 2 * 10 < step < 3 * weights
