import pytest

from tests.helpers import noise_picture
from tests.pretrained import pipelines


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    """A small pipeline of each text-to-image family, by name."""
    return {name: build(tmp_path_factory.mktemp(name)) for name, build in pipelines.FAMILIES.items()}


@pytest.fixture(scope="session")
def captioned(tmp_path_factory):
    """Four captioned images of 16x16."""
    folder = tmp_path_factory.mktemp("captioned")
    for number, caption in enumerate(["a cat", "a dog", "an owl", "a fox"]):
        noise_picture(number, (16, 16)).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(caption)
    return folder


@pytest.fixture
def quick(captioned):
    """The flags of a short run on those."""
    return f"--data {captioned} --batch-size 2 --steps 2 --num-samples 0 --threads 1"
