"""pytest fixtures that the training tests share."""

import pytest
import tiny_models
import torch
from training_helpers import save_initial_weights


@pytest.fixture(autouse=True)
def single_cpu_thread(monkeypatch):
    """As in the tests' subprocesses, so that results are comparable bit for bit."""
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="session")
def pixel_weights_path(tmp_path_factory):
    return save_initial_weights(tmp_path_factory.mktemp("weights"), tiny_models.PIXEL)
