import pytest
import torch

from ddpm_trainer.config.formulas import sizes
from ddpm_trainer.config.layers import Layer
from ddpm_trainer.config.networks import NetworkOptions
from ddpm_trainer.config.recipe import values_of
from ddpm_trainer.core.batch import ANY_CLASS, Condition
from ddpm_trainer.networks.layers import NetworkShape
from ddpm_trainer.weights.build import build_network

KINDS = ["unet", "ddpm-unet", "transformer"]


def randomised(shape, **settings):
    torch.manual_seed(0)
    channels, height, width = shape
    flat = values_of("plain", on_cpu=True) | {"image_size": [max(height, width)] * 2, "channels": 3} | settings
    spec = Layer(sizes(Layer(flat), growth=1) | flat).section(NetworkOptions)
    network = build_network(spec, NetworkShape(channels, channels, height, width, classes=3))
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.05)
    return network


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 13, 30), (4, 100, 9)])
def test_any_shape_comes_back_with_rows_unmixed_and_every_weight_used(kind, shape):
    network, images = randomised(shape, network=kind), torch.randn(2, *shape)
    time, labels = torch.tensor([10.0, 900.0]), torch.tensor([0, ANY_CLASS])
    output = network(images, time, Condition(labels))
    assert output.shape == images.shape
    torch.testing.assert_close(output[1:], network(images[1:], time[1:], Condition(labels[1:])), atol=1e-4, rtol=1e-4)
    output.square().sum().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())  # or DDP would raise


@pytest.mark.parametrize("kind", KINDS)
def test_activation_checkpointing_saves_less_and_changes_nothing(kind):
    def gradients_and_saved(recompute):
        network, saved = randomised((3, 16, 16), network=kind, dropout=0.3, activation_checkpointing=recompute), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: saved.append(each.numel()) or each, lambda each: each
        ):
            loss = network(torch.randn(8, 3, 16, 16), torch.ones(8), Condition(torch.zeros(8).long())).square().sum()
        return torch.autograd.grad(loss, list(network.parameters())), sum(saved)

    (plain, many), (recomputed, few) = gradients_and_saved(False), gradients_and_saved(True)
    assert all(map(torch.equal, plain, recomputed)) and few < many / 2


@pytest.mark.parametrize("kind", KINDS)
def test_no_graph_break(kind):
    network, inputs = (
        randomised((3, 8, 8), network=kind),
        (torch.randn(2, 3, 8, 8), torch.ones(2), Condition(torch.tensor([0, 1]))),
    )
    torch.compiler.reset()
    assert torch.equal(torch.compile(network, backend="eager", fullgraph=True)(*inputs), network(*inputs))
