import jax
import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _forbid_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def single_cpu(monkeypatch):
    """Selects the code paths for a single CPU device."""
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")


@pytest.fixture
def accelerator_kernels(monkeypatch):
    """Selects the accelerator's branch of `lax.platform_dependent`."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())


@pytest.fixture
def fields():
    """Positive predictions and targets, and a mask, each of shape (8, 4, 5, 3)."""
    predictions, targets = np.float32(np.random.default_rng(0).lognormal(size=(2, 8, 4, 5, 3)))
    return predictions, targets, np.random.default_rng(1).random(targets.shape) < 0.8
