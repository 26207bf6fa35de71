"""One set of random tensors for dynfuse and its peers, and the check of a result against PyTorch's."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from benchmarks.rows import torch_8bit, torch_definitions, torch_everyday
from benchmarks.rows.table import Row
from benchmarks.rows.torch_definitions import Function, Model
from dynfuse.ir.dtypes import Array, DType
from dynfuse.ops.quantization import Dequantize
from dynfuse.spec import Spec
from dynfuse.spec.data.sources import Random

_LEAST_RMS = 1e-3


class CheckError(Exception):
    """A result that no time may be reported for."""


@dataclass(frozen=True)
class Sample:
    row: Row
    spec: Spec
    tensors: dict[str, torch.Tensor]

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [self.tensors[name] for name in self.spec.graph.inputs]

    def array(self, name: str) -> Array:
        return as_array(self.tensors[name])

    @property
    def function(self) -> Function:
        module = {"everyday": torch_everyday, "8bit": torch_8bit}.get(self.row.group, torch_definitions)
        return getattr(module, self.row.definition)

    def model(self, dtype: torch.dtype | None = None) -> Model:
        constants = {name: self.tensors[name].to(dtype) for name in self.spec.graph.constants}
        if self.row.group != "everyday":  # PyTorch takes OHWI filters as OIHW with channels-last strides.
            constants |= {name: w.permute(0, 3, 1, 2) for name, w in constants.items() if w.ndim == 4}
        return Model(self.function, self.spec.params, self.spec.graph.inputs, constants)

    @cached_property
    def wanted(self) -> list[torch.Tensor]:
        """Eager PyTorch's results in a wider type, so that its own rounding takes none of the tolerance."""
        in_f32 = self.row.group == "everyday" and self.inputs[0].dtype is torch.float32
        dtype = torch.float64 if in_f32 else torch.float32
        results = self.model(dtype)(*(x.to(dtype) if x.is_floating_point() else x for x in self.inputs))
        return list(results) if isinstance(results, tuple) else [results]

    def check(self, results: Mapping[str, Array]) -> float:
        got = [as_tensor(results[name]).to(self.wanted[0].device) for name in self.spec.graph.outputs]
        wanted = self.wanted
        if chosen := torch_everyday.CHOSEN.get(self.function):
            got, wanted = chosen(self.tensors, *got), chosen(self.tensors, *wanted)
        return max(check(*pair) for pair in zip(got, wanted, strict=True))


def draw(row: Row, spec: Spec, place: str) -> Sample:
    """The spec's distributions, drawn by PyTorch: on a GPU that saves seconds for every row."""
    generator = torch.Generator(place).manual_seed(0)
    tensors = {}
    fp8_codes = {
        each.inputs[0]
        for each in spec.graph.operations
        if isinstance(each.operator, Dequantize) and each.operator.format == "e4m3"
    }
    for name in (*spec.graph.inputs, *spec.graph.constants):
        source, tensor = spec.source(name), spec.graph.tensors[name]
        assert isinstance(source, Random)
        data, values = source.data, torch.empty(tensor.shape, device=place)
        if name in fp8_codes:  # No distribution of bytes looks like a model's values.
            values = values.normal_(generator=generator).to(torch.float8_e4m3fn).view(torch.uint8)
        elif data.random == "normal":
            values.normal_(data.mean or 0, data.std or 1, generator=generator)
        else:
            values.uniform_(data.low or 0, data.high or 1, generator=generator)
        tensors[name] = values.to(getattr(torch, tensor.dtype.numpy.name))
    return Sample(row, spec, tensors)


def as_tensor(array: Array) -> torch.Tensor:
    """By way of its bytes, since PyTorch does not know NumPy's bf16."""
    data = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return data.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def as_array(tensor: torch.Tensor) -> Array:
    data = torch.atleast_1d(tensor.cpu()).view(torch.uint8).numpy()
    array: Array = data.view(DType(str(tensor.dtype).removeprefix("torch.")).numpy)
    return array.reshape(tensor.shape)


def error_shares(got: torch.Tensor, wanted: torch.Tensor, least_rms: float = _LEAST_RMS) -> torch.Tensor:
    """Each element's error as a share of the default tolerance. An integer has none."""
    if not got.is_floating_point():
        return torch.where(got == wanted, 0, torch.inf)
    rms = float(wanted.square().mean().sqrt())
    if not rms >= least_rms:
        raise CheckError(f"the results' root mean square is only {rms:.1e}")
    tolerance = DType(str(got.dtype).removeprefix("torch.")).tolerance
    return (got.to(wanted.dtype) - wanted).abs_() / (tolerance * (wanted.abs() + (rms or _LEAST_RMS)))


def check(got: torch.Tensor, wanted: torch.Tensor, most: float = 1, least_rms: float = _LEAST_RMS) -> float:
    """The worst element's share of the tolerance. Raises a CheckError above `most`."""
    if got.shape != wanted.shape:
        raise CheckError(f"the result's shape is {list(got.shape)}, not {list(wanted.shape)}")
    if broken := int((~got.isfinite()).sum()):
        raise CheckError(f"{broken} of {got.numel()} results are not finite")
    shares = error_shares(got, wanted, least_rms)
    if not (worst := float(shares.max())) <= most:
        at = tuple(map(int, torch.unravel_index(shares.argmax().cpu(), got.shape))) if got.ndim else ()
        raise CheckError(
            f"{int((shares > most).sum())} of {got.numel()} results miss; "
            f"at {list(at)} it is {float(got[at]):.6g}, not {float(wanted[at]):.6g}"
        )
    return worst
