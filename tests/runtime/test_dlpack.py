"""Arrays of other libraries on the host, through DLPack."""

import numpy as np
import pytest
import torch

import dynfuse
from dynfuse.ir.dtypes import DType

COPY = {"tensors": {"x": {}, "y": {}}, "operators": ["y = x"]}


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", DType)
def test_every_dtype_goes_in_and_comes_out(dtype):
    x = (torch.arange(12).reshape(3, 4) % 3).to(getattr(torch, dtype.numpy.name)).T
    y = torch.from_dlpack(dynfuse.compile(COPY, device="cpu").run({"x": OnlyDLPack(x)}, on_device=True)["y"])
    assert y.dtype == x.dtype and y.tolist() == x.tolist()


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_arrays(shape):
    y = dynfuse.compile(COPY, device="cpu").run({"x": torch.ones(shape)}, on_device=True)["y"]
    assert torch.equal(torch.from_dlpack(y), torch.ones(shape))


def test_an_output_on_the_host_is_filled_by_a_wait():
    spec = {"tensors": {"x": {}, "w": {"constant": True}, "y": {}}, "operators": ["y = x * w"]}
    ones, y = torch.ones(2, 3, dtype=torch.bfloat16), torch.zeros(3, 2, dtype=torch.bfloat16)
    binding = dynfuse.compile(spec, constants={"w": 5 * ones}).bind({"x": ones}, {"y": y.T})
    binding.launch()
    binding.wait()
    assert (y == 5).all()


def test_what_cannot_be_bound_is_refused_by_name():
    pipeline = dynfuse.compile(COPY)
    with pytest.raises(dynfuse.SpecError, match=r"tensor 'x' cannot be bound to this Tensor.*no dtype here"):
        pipeline.run({"x": torch.ones(2, dtype=torch.complex64)})
    with pytest.raises(dynfuse.SpecError, match=r"tensor 'x' cannot be bound to this Tensor.*detach"):
        pipeline.run({"x": torch.ones(2, requires_grad=True)})
    with pytest.raises(dynfuse.SpecError, match="output 'y' can only be bound to"):
        pipeline.bind({"x": np.ones(2)}, {"y": [0.0, 0.0]})


class InSeveralPlaces(OnlyDLPack):
    """As a sharded JAX array is. It can only give a copy of itself."""

    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__, self.__array__ = self._refuse, lambda *_, **__: array.copy()

    def _refuse(self, **_):
        raise BufferError("it is sharded")


@pytest.mark.parametrize("lend", [OnlyDLPack, InSeveralPlaces])
def test_an_array_that_results_would_not_reach_is_only_an_input(lend):
    pipeline, values = dynfuse.compile(COPY), np.arange(3.0)
    values.flags.writeable = lend is InSeveralPlaces
    assert pipeline.run({"x": lend(values)})["y"].tolist() == [0, 1, 2]
    with pytest.raises(dynfuse.SpecError, match="output 'y' is read-only"):
        pipeline.bind({"x": np.ones(3)}, {"y": lend(values)})


def test_a_copy_of_a_result_is_apart_from_it():
    y = dynfuse.compile(COPY, device="cpu").run({"x": np.arange(3.0)}, on_device=True)["y"]
    np.from_dlpack(y, copy=True)[:] = 7
    assert np.from_dlpack(y).tolist() == [0, 1, 2]
