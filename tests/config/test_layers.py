import pytest

from ddpm_trainer.config.given import TRAIN_SECTIONS
from ddpm_trainer.config.layers import STORED, UNSET, Layer, Layers


def layers(stored, *given):
    return Layers(TRAIN_SECTIONS, tuple(map(Layer, given)), Layer(stored))


UNET = {"network": "unet", "widths": [8], "dropout": 0.1}


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [
        pytest.param({"lr": 1, "seed": 2}, {"lr": 3}, {"lr": 3, "seed": 2}, id="the higher wins"),
        pytest.param({"steps": 9}, {"epochs": 2}, {"epochs": 2}, id="a length in another unit"),
        pytest.param({"phases": [], "lr": 1}, {"minutes": 2}, {"lr": 1, "minutes": 2}, id="phases are a length"),
        pytest.param({"warmup_steps": 9}, {"steps": 2}, {"warmup_steps": 9, "steps": 2}, id="another quantity stays"),
        pytest.param(UNET, {"network": "transformer"}, {"network": "transformer", "dropout": 0.1}, id="a new leader"),
        pytest.param({"widths": [8]}, {"network": "unet"}, {"widths": [8], "network": "unet"}, id="the default leader"),
        pytest.param({"widths": [8]}, {"network": "transformer"}, {"network": "transformer"}, id="not the default"),
        pytest.param(
            {"final_noise": 0}, {"objective": "flow"}, {"final_noise": 0, "objective": "flow"}, id="or objective"
        ),
        pytest.param({"mixture_first": True}, {"mixture_clusters": 0}, {"mixture_clusters": 0}, id="no mixture"),
        pytest.param(UNET, {"network": "unet"}, UNET, id="the same leader again"),
        pytest.param(
            {"optimizer": "muon", "lr": 1},
            {"optimizer": "adamw", "betas": [0, 0]},
            {"optimizer": "adamw", "betas": [0, 0]},
            id="a follower beside its new leader",
        ),
    ],
)
def test_what_a_higher_layer_displaces(lower, upper, expected):
    assert layers(lower, upper).merged.flat == expected
    assert layers({}, lower, upper).merged.flat == expected


def test_a_recipe_that_a_flag_overrules_does_not_disturb_the_stored_run():
    stored = {"optimizer": "adamw", "lr": 0.5}
    assert layers(stored, {"optimizer": "muon"}, {"optimizer": "adamw"}).merged.flat == stored


@pytest.mark.parametrize(
    ("keys", "height"), [(["seed"], UNSET), (["lr"], STORED), (["epochs"], 1), (["steps", "epochs"], 2)]
)
def test_the_height_is_that_of_the_highest_layer_with_any_of_the_keys(keys, height):
    assert layers({"lr": 1, "steps": 1}, {"epochs": 1}, {"steps": 2}).height(*keys) == height
