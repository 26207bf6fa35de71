"""Fixtures that every test may use."""

import gc
import os
import re
import tempfile
import zlib

import pytest

from dynfuse.errors import DynfuseError
from dynfuse.runtime import open_device
from dynfuse.target import TargetName

pytest_plugins = ["tests.support.commands", "tests.support.cuda_stand_in"]

_cache = tempfile.TemporaryDirectory(prefix="dynfuse-tests-")
os.environ["DYNFUSE_CACHE_DIR"] = _cache.name
# An element that no kernel writes must not pass as a zero, or as the last run's value.
os.environ["DYNFUSE_POISON"] = "1"
# Mesa lists its device only if asked.
os.environ.setdefault("RUSTICL_ENABLE", "llvmpipe")

PLACEMENTS = [pytest.param(("cpu", name), id=name) for name in ("cpu", "portable", "mma")] + [
    pytest.param(("gpu", name), id=f"gpu-{name}", marks=pytest.mark.gpu)
    for name in ("portable", "mma", "wgmma")
]


def _leave_out_unless_sampled(item):
    """A CPU is slow to build a GPU's schedules, so by default it takes a sample of their cases."""
    mark, case = item.get_closest_marker("sampled"), re.search(r"\[(?:portable|mma)-(.*)", item.name)
    if mark and case and zlib.crc32(case[1].encode()) % mark.kwargs["one_in"]:
        item.add_marker(pytest.mark.long)


def pytest_collection_modifyitems(items):
    """A case's `portable` and `mma` kernels are often the same, and neighbours share their builds."""
    for item in items:
        _leave_out_unless_sampled(item)
    places = {}
    items.sort(
        key=lambda item: places.setdefault(re.sub(r"\[(portable|mma)\b", "", item.nodeid), len(places))
    )


@pytest.fixture(autouse=True, scope="module")
def survivors_frozen():
    """Each full collection would otherwise spend most of a second on PyTorch's objects and pytest's."""
    yield  # A test that makes errors of warnings must not meet those of an earlier module's garbage.
    gc.collect()
    gc.freeze()


@pytest.fixture(params=PLACEMENTS)
def placement(request):
    """Keywords for `dynfuse.compile`. On the CPU, `mma` runs with its PTX emulated."""
    kind, target = request.param
    if kind == "cpu":
        return {"device": os.environ.get("DYNFUSE_TEST_CPU", "cpu"), "target": target}
    try:
        if open_device("gpu").target(TargetName(target)).emulated:
            pytest.skip(f"this GPU lacks {target}")
    except DynfuseError as error:
        pytest.skip(error.cause)
    return {"device": "gpu", "target": target}
