import numpy as np
import pytest
import torch
import transformers
from torchvision import transforms

from ddpm_trainer.evaluation.features import Extractor
from tests.helpers import noise_picture


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_dinov2_sees_what_pillow_resizes_in_8_bits(features, mode):
    folder = features.removeprefix("--features ")
    pictures = [noise_picture(seed, (28, 20)).convert(mode) for seed in range(3)]
    prepare = transforms.Compose(
        [
            transforms.Resize((224, 224), transforms.InterpolationMode.BICUBIC),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    network = transformers.Dinov2Model.from_pretrained(folder).eval()
    expected = network(torch.stack([prepare(picture.convert("RGB")) for picture in pictures])).pooler_output
    found = Extractor(folder, torch.device("cpu")).of_batch(np.stack([np.atleast_3d(each) for each in pictures]))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
