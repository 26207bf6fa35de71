"""One set of random tensors for dynfuse and its peers, and the check of a result against PyTorch's."""

from dataclasses import dataclass

import numpy as np
import torch

from benchmarks.definitions import Model
from benchmarks.rows import Row
from dynfuse.ir.dtypes import Array, DType
from dynfuse.spec import Spec
from dynfuse.spec.data.sources import Random

_TORCH_DTYPES = {DType.F16: torch.float16, DType.BF16: torch.bfloat16, DType.F32: torch.float32}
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
        data = self.tensors[name].cpu().view(torch.uint8).numpy()
        return data.view(self.spec.graph.tensors[name].dtype.numpy)

    def model(self, dtype: torch.dtype | None = None) -> Model:
        constants = {name: self.tensors[name].to(dtype) for name in self.spec.graph.constants}
        return Model(self.row.definition, self.spec.params, self.spec.graph.inputs, constants)

    def wanted(self) -> torch.Tensor:
        """Eager PyTorch's result in f32, so that the peer's own rounding takes none of the tolerance."""
        searching, torch.backends.cudnn.benchmark = (
            torch.backends.cudnn.benchmark,
            False,
        )  # It runs only once.
        result: torch.Tensor = self.model(torch.float32)(*(tensor.float() for tensor in self.inputs))
        torch.backends.cudnn.benchmark = searching
        return result


def draw(row: Row, spec: Spec, place: str) -> Sample:
    """The spec's distributions, drawn by PyTorch: on a GPU that saves seconds for every row."""
    generator = torch.Generator(place).manual_seed(0)
    tensors = {}
    for name in (*spec.graph.inputs, *spec.graph.constants):
        source, tensor = spec.source(name), spec.graph.tensors[name]
        assert isinstance(source, Random) and source.data.random == "normal"
        values = torch.empty(tensor.shape, device=place)
        values.normal_(source.data.mean or 0, source.data.std or 1, generator=generator)
        tensors[name] = values.to(_TORCH_DTYPES[tensor.dtype])
    return Sample(row, spec, tensors)


def check(result: Array, wanted: torch.Tensor) -> float:
    """The worst element's error as a share of what is allowed. Raises a CheckError above 1."""
    dtype = DType(result.dtype.name)
    got = torch.from_numpy(result.view(np.uint8)).view(_TORCH_DTYPES[dtype]).to(wanted.device).float()
    if got.shape != wanted.shape:
        raise CheckError(f"the result's shape is {list(got.shape)}, not {list(wanted.shape)}")
    if broken := int((~got.isfinite()).sum()):
        raise CheckError(f"{broken} of {got.numel()} results are not finite")
    rms = float(wanted.square().mean().sqrt())
    if not rms >= _LEAST_RMS:
        raise CheckError(f"the results' root mean square is only {rms:.1e}")
    shares = (got - wanted).abs_() / (dtype.tolerance * (wanted.abs() + rms))
    if not (worst := float(shares.max())) <= 1:
        at = tuple(map(int, np.unravel_index(int(shares.argmax()), result.shape)))
        raise CheckError(
            f"{int((shares > 1).sum())} of {got.numel()} results miss; "
            f"at {list(at)} it is {float(got[at]):.6g}, not {float(wanted[at]):.6g}"
        )
    return worst
