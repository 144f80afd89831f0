"""The parts of a model work together without knowing of one another."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from ddpm_trainer import TrainerError, load
from ddpm_trainer.config.conditioning import ConditionRequest
from ddpm_trainer.core.batch import ANY_CLASS, Condition
from ddpm_trainer.models.conditioning import ClassLabels, Conditioner, ConditionKind, SampleConditions
from tests.helpers import assert_same_run, noise_picture, pixels, succeed, trainer_for


class Brightness(ConditionKind):
    """A kind of condition that the product does not have: the image in grey."""

    request_fields = ()
    input_channels = 1

    def from_batch(self, batch):
        return Condition(input_channels=batch.images.mean(1, keepdim=True))

    def from_request(self, request, examples):
        greys = [grey for batch in examples for grey in self.from_batch(batch).input_channels.split(1)]
        if not greys:
            raise TrainerError("This model needs a grey image.")  # a real kind would read one by `read_picture`
        wanted = [Condition(input_channels=grey) for grey in greys]
        return SampleConditions(wanted, negative=Condition(input_channels=torch.zeros_like(greys[0])), are_rows=False)

    def encode(self, condition, dropped):
        return Condition(input_channels=condition.input_channels * ~dropped[:, None, None, None])


@pytest.fixture
def with_brightness(monkeypatch):
    def build(spec):
        classes = spec.conditioning.classes
        return Conditioner([Brightness(), *([ClassLabels(classes)] if classes else [])])

    monkeypatch.setattr("ddpm_trainer.weights.build.build_conditioner", build)


@pytest.mark.parametrize(
    "flags",
    [
        "--class-conditional --mixture-clusters 2 --guidance 2",
        "--network ddpm-unet --widths 8 --objective ddpm",
        "--network transformer --widths 8 --objective edm",
    ],
)
def test_a_new_kind_of_condition_trains_resumes_and_samples_beside_the_other_parts(with_brightness, tiny, flags):
    for out, stop in (("whole", 4), ("broken", 2), ("broken", 4)):
        tiny(f"--out {out} --steps 4 --stop-at-step {stop} --num-samples 2 --sample-steps 2 --flip {flags}")
    assert_same_run("whole", "broken")
    assert (pixels("whole/sample-1.png") == pixels("broken/sample-1.png")).all()


def test_a_new_kind_of_condition_reaches_the_network_in_training_and_in_the_grid(with_brightness):
    greys = F.interpolate(torch.rand(200, 1, 2, 2, generator=torch.Generator().manual_seed(0)), 8).mul(255).byte()
    np.save("greys.npy", greys.numpy())
    flags = {"recipe": "tiny", "steps": 300, "optimizer": "muon", "held_out": 0.1, "num_samples": 1}
    trainer = trainer_for(data="greys.npy", out="run", **flags)
    trainer.train()
    first_held_out = next(iter(trainer._callbacks[0]._batches)).images[0, 0]
    assert abs(pixels("run/sample-3.png") - 127.5 * (first_held_out.numpy() + 1)).mean() < 20


def test_a_condition_for_every_image_makes_a_square_grid_and_cannot_be_left_out(with_brightness, tiny):
    tiny("--out run --steps 1 --num-samples 9 --sample-steps 2")
    height, width, _ = pixels("run/sample-1.png").shape
    assert height == width
    with pytest.raises(TrainerError, match="needs a grey image"):
        load("run").sample()


def test_several_kinds_take_their_turns_together():
    class Letters(Brightness):
        def from_request(self, request, examples):
            return SampleConditions(
                [Condition(captions=[letter]) for letter in "abc"], negative=Condition(captions=[""])
            )

    choices = Conditioner([ClassLabels(["cat", "dog"]), Letters()]).from_request(ConditionRequest())
    wanted = Condition.join(choices.wanted)
    assert (wanted.class_ids.tolist(), wanted.captions) == ([0, 1, 0], ["a", "b", "c"])
    assert (choices.negative.class_ids.tolist(), choices.negative.captions) == ([ANY_CLASS], [""])


def test_a_dropped_class_is_any_class():
    encoded = ClassLabels(["cat", "dog"]).encode(Condition(torch.tensor([0, 1, 1])), torch.tensor([False, True, False]))
    assert encoded.class_ids.tolist() == [0, ANY_CLASS, 1]


def test_a_fine_tune_keeps_each_known_class_under_its_new_number(tiny):
    tiny("--out base --steps 5 --class-conditional --mixture-clusters 2")
    for name in ("odd", "other"):
        Path("data", name).mkdir(parents=True)
        noise_picture(len(name)).save(f"data/{name}/0.png")
    succeed("train --from base --data data --out run --steps 1 --lr 1e-12 --num-samples 0")
    base, tuned = load("base").state_dict(), load("run").state_dict()
    for table in ("network.embedding.labels.weight", "mixture.log_weights"):
        torch.testing.assert_close(tuned[table], base[table][[1, ANY_CLASS, ANY_CLASS]])
        assert not torch.allclose(base[table][1], base[table][ANY_CLASS])
