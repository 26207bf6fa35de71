import pytest
import torch

from dynfuse.torch.segments.segment import Segment


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where new tensors go. On a GPU, eager mode computes f32 in full, as dynfuse does."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.device(request.param)


@pytest.fixture
def segments(monkeypatch):
    """Each call of a segment."""
    calls, run = [], Segment.run

    def recording(segment, *inputs):
        calls.append(segment)
        return run(segment, *inputs)

    monkeypatch.setattr(Segment, "run", recording)
    return calls
