from pathlib import Path

import pytest

from ddpm_trainer.core.files import atomic_write, remove
from tests.helpers import names


def test_two_writers_of_one_file_both_succeed_and_it_is_whole():
    path = Path("features.npy")
    with atomic_write(path) as first:
        first.write(b"the first")
        with atomic_write(path) as second:
            second.write(b"the second, and longer")
        assert path.read_bytes() == b"the second, and longer"
    assert path.read_bytes() == b"the first" and list(Path().iterdir()) == [path]


def test_under_windows_a_run_waits_for_a_reader_to_close_its_checkpoints(tiny, monkeypatch):
    def refusing_twice(real):
        def change(path, *arguments, **options):
            if ".pt" in path.name and path.exists():
                tries.append(path.name)
                if len(tries) % 3:
                    error = PermissionError(13, "The file is being used by another process")
                    error.winerror = 32
                    raise error
            return real(path, *arguments, **options)

        return change

    tries = []
    monkeypatch.setattr("time.sleep", lambda _: None)
    for method in ("replace", "unlink"):
        monkeypatch.setattr(Path, method, refusing_twice(getattr(Path, method)))
    for stop in (1, 8):
        tiny(f"--out run --steps 8 --save-every 2 --keep 1 --stop-at-step {stop}")
    assert names("run", "model-*") == ["model-4.pt"] and {"model-2.pt", "model-3.pt"} <= set(tries)


def test_any_other_denial_is_raised_at_once(monkeypatch):
    def deny(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "unlink", deny)
    monkeypatch.setattr("time.sleep", pytest.fail)
    with pytest.raises(PermissionError):
        remove(Path("file"))
