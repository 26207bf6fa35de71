import pytest

from dynfuse.onnx_import import cache


@pytest.fixture(autouse=True)
def imports_written():
    """An import is cached in the background, and must not land in the empty cache of the next test."""
    yield
    for thread in cache._writers.copy():
        thread.join()
