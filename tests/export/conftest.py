import pytest


@pytest.fixture
def short_palette(monkeypatch):
    """One turn of each of the palette's loops, since tracing unrolls them."""
    monkeypatch.setattr("ddpm_trainer.models.palette._KMEANS_ITERATIONS", 1)
    monkeypatch.setattr("ddpm_trainer.models.palette._SMOOTHING_ITERATIONS", 1)
