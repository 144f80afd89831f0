from pathlib import Path

from ddpm_trainer.core.files import atomic_write


def test_two_writers_of_one_file_both_succeed_and_it_is_whole():
    path = Path("features.npy")
    with atomic_write(path) as first:
        first.write(b"the first")
        with atomic_write(path) as second:
            second.write(b"the second, and longer")
        assert path.read_bytes() == b"the second, and longer"
    assert path.read_bytes() == b"the first" and list(Path().iterdir()) == [path]
