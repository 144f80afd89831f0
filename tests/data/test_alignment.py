import numpy as np
import pytest

from ddpm_trainer.config.data import ReadingOptions, UsageOptions
from ddpm_trainer.data.dataset import DataReader
from ddpm_trainer.data.inspection import alignment


@pytest.mark.parametrize("share", [0, 0.2, 0.6])
def test_it_is_the_share_of_the_detail_that_all_images_have(share):
    random = np.random.default_rng(0)
    values = share**0.5 * random.normal(size=(32, 32)) + (1 - share) ** 0.5 * random.normal(size=(200, 32, 32))
    np.save("images.npy", (128 + 25 * values).clip(0, 255).astype(np.uint8))
    dataset = DataReader(print).dataset(ReadingOptions(data="images.npy"), UsageOptions())
    assert alignment(dataset.stream) == pytest.approx(share, abs=0.002 + 0.15 * share)
