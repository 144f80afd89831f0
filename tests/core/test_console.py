import os
import select
import sys

import pytest

from ddpm_trainer.core.console import ProgressBar


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_that_reports_no_size_still_gets_progress(monkeypatch):
    reader, writer = os.openpty()  # which has 0 rows until it is given some
    os.set_blocking(reader, False)
    with open(writer, "w") as terminal, open(reader, "rb", buffering=0) as screen:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdout", terminal)
        with ProgressBar("step", 2, "step") as bar:
            bar.advance(2, "loss 1")
        assert select.select([screen], [], [], 10)[0] and b"step 2/2, loss 1" in screen.read()
