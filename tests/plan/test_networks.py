"""Whole networks, planned without a device."""

import pytest

from dynfuse.graph import Stage
from dynfuse.plan.model import Lifetime
from dynfuse.target import TargetName
from tests.support.kernels import plan_of, run_kernels
from tests.support.specs import SPECS, load


@pytest.mark.parametrize("target", TargetName)
def test_resnet18_takes_a_kernel_for_each_layer(target):
    kernels = run_kernels(load(SPECS / "scoreboard/cpu/resnet18_b1.yaml"), target)
    # 20 convolutions, two poolings and the classifier.
    assert len(kernels) == 23
    assert len({kernel.source for kernel in kernels}) < 20


@pytest.fixture(scope="module")
def resnet50():
    return plan_of(load(SPECS / "scoreboard/resnet50_b64.yaml"), "wgmma")


def test_resnet50s_pool_is_close_to_its_live_set(resnet50):
    pooled = [buffer for buffer in resnet50.buffers.values() if buffer.lifetime is Lifetime.TEMPORARY]
    live = max(
        sum(buffer.tensor.nbytes for buffer in pooled if buffer.span[0] <= position <= buffer.span[1])
        for position in range(len(resnet50.kernels))
    )
    assert live <= sum(resnet50.slots[Stage.RUN]) <= 1.2 * live


def test_resnet50_moves_no_more_in_nchw(resnet50):
    nchw, nhwc = (
        run_kernels(load(SPECS / "scoreboard/variants/resnet50_nchw.yaml"), "wgmma"),
        resnet50.stage_kernels(Stage.RUN),
    )
    assert [kernel.bytes_moved for kernel in nchw] == [kernel.bytes_moved for kernel in nhwc]
