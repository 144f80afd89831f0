import re

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms
from torchvision.datasets import ImageFolder

from ddpm_trainer import Diffusion, Images, Trainer, TrainerError
from tests.api.networks import Small
from tests.helpers import Jittered, Regression, assert_same_run, checkpoint, loader, noise_picture

PICTURES = [noise_picture(number, (6, 4)) for number in range(6)]
BYTES = torch.tensor(np.stack(PICTURES)).permute(0, 3, 1, 2)


class Recording(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, batch):
        self.batch = batch
        return self.weight.sum()


def first_batch(data):
    model = Recording()
    Trainer(model, data, out="run", steps=1, batch_size=len(data)).train()
    return model.batch


def as_set(images):
    return {(255 * image).round().byte().numpy().tobytes() for image in images}


@pytest.mark.parametrize(
    "source",
    [
        BYTES,
        BYTES / 255,
        BYTES.double() / 127.5 - 1,
        np.stack(PICTURES),
        PICTURES,
        TensorDataset(BYTES / 255),
        [{"image": picture, "text": "a"} for picture in PICTURES],
    ],
    ids=["bytes", "0..1", "-1..1", "numpy", "pil", "dataset", "mappings"],
)
def test_images_in_any_form_reach_a_module_as_they_are(source):
    assert as_set(first_batch(Images(source))) == as_set(BYTES / 255)


def test_labels_stay_with_their_images_of_any_size():
    pairs = [(torch.full((1, 4 + label, 4), 50 * label, dtype=torch.uint8), label) for label in (2, 0, 1, 2)]
    data = Images(pairs, image_size=4, class_conditional=True)
    images, labels = first_batch(data)
    assert data.classes == ("0", "1", "2") and data.shape == (1, 4, 4)
    assert (255 * images[:, 0, 0, 0]).round().tolist() == (50 * labels).tolist()


def test_random_transforms_are_warned_of_and_do_not_strand_a_run(pictures, capsys):
    transform = transforms.Compose([transforms.ColorJitter(0.5), transforms.ToTensor()])
    for stop in (1, None):
        dataset = datasets.ImageFolder(pictures, transform)
        Trainer(Diffusion(Small(), dataset), dataset, out="run", steps=2, num_samples=0, stop_at_step=stop).train()
    output = capsys.readouterr()
    assert "random transforms" in output.err and "Resuming" in output.out


def test_a_bare_dataset_with_a_batch_size_is_its_shuffling_loader():
    Trainer(Regression(), Jittered(), out="bare", steps=4, batch_size=8, accumulate=2).train()
    Trainer(Regression(), loader(4), out="loader", steps=4, accumulate=2).train()
    assert_same_run("bare", "loader")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (DataLoader(BYTES), "DataLoader's dataset"),
        (iter(PICTURES), "not from a list_iterator"),
        (torch.rand(4, 5), "not [4, 5]"),
        ([torch.zeros(2, 5, 6, 7)], "shape [2, 5, 6, 7]"),
        (["a.png"], "Item 0"),
        ([], "empty"),
        (5 * torch.linspace(-1, 1, 48).reshape(1, 3, 4, 4), "has values from -5 to 5"),
    ],
)
def test_what_is_not_images_is_named(source, message):
    with pytest.raises(TrainerError, match=re.escape(message)):
        Images(source)


def test_a_dataset_keeps_the_names_and_the_numbers_of_its_classes(pictures):
    folder = ImageFolder(pictures)
    assert Images(folder, class_conditional=True).classes == ("even", "odd")
    folder.classes = ["zebra", "ant"]
    assert Images(torch.utils.data.Subset(folder, [9, 0]), class_conditional=True).classes == ("zebra", "ant")


def test_an_open_picture_is_turned_upright_as_its_file_is():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (48, 40), "red").save("a.jpg", exif=exif)
    assert Images([Image.open("a.jpg")]).shape == Images("a.jpg").shape == (3, 48, 40)


def test_a_run_of_eight_bits_goes_on_so_in_a_program():
    images = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    for data, stop in ((Images(images, bits=8), 1), (Images(images), 2)):
        Trainer(
            Diffusion(Small(), data), data, out="run", steps=2, stop_at_step=stop, batch_size=2, num_samples=0
        ).train()
    assert (checkpoint("run")["step"], checkpoint("run")["settings"]["bits"]) == (2, 8)
