import pytest
import torch
import torch._inductor.config


@pytest.fixture(autouse=True)
def torch_settings():
    """The benchmark changes them for its whole process."""
    with torch.enable_grad(), torch._inductor.config.patch(freezing=False):
        yield
