"""A progress bar and the newest grid inside a notebook's cell, where a terminal's bar cannot be drawn."""

import html
import sys
import time

from PIL import Image

from ddpm_trainer.core.console import duration
from ddpm_trainer.report.page import data_url

_SECONDS_BETWEEN_UPDATES = 0.5


def in_a_notebook() -> bool:
    """Return whether this process is the kernel of Jupyter, Colab or the like."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookView:
    """Two outputs of the cell, which are replaced in place. They are plain HTML, and need no widgets."""

    def __init__(self, total: int, done: int) -> None:
        from IPython.display import display

        self._total = total
        self._done = self._done_at_start = done
        self._start_time = time.monotonic()
        self._last_update_time = -_SECONDS_BETWEEN_UPDATES
        self._bar, self._grid = (display({"text/plain": ""}, raw=True, display_id=True) for _ in range(2))

    def advance(self, count: int, note: str) -> None:
        self._done += count
        now = time.monotonic()
        if now - self._last_update_time < _SECONDS_BETWEEN_UPDATES and self._done < self._total:
            return
        self._last_update_time = now
        seconds_left = (now - self._start_time) / (self._done - self._done_at_start) * (self._total - self._done)
        text = f"step {self._done}/{self._total}, {duration(seconds_left)} left, {note}"
        bar = f'<progress value="{self._done}" max="{self._total}"></progress> {html.escape(text)}'
        self._bar.update({"text/plain": text, "text/html": bar}, raw=True)

    def show(self, grid: Image.Image, step: int) -> None:
        text = f"Samples at step {step:,}"
        picture = f'<img src="{data_url(grid)}" alt="{text}" width="420" style="image-rendering: pixelated"><br>{text}'
        self._grid.update({"text/plain": text, "text/html": picture}, raw=True)
