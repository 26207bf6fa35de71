"""Collects the parts of one OpenCL program: arguments, helpers, hooks, and the template that calls them."""

import itertools
import math
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jinja2

from dynfuse.fusion.groups import ROW, Group, Store
from dynfuse.graph.model import Stage
from dynfuse.ir.bounded import Bounded, OpenSizeError, Question, number_of, typical
from dynfuse.ir.dtypes import DType, Shape
from dynfuse.ir.expr import Expr, Tensor, run_time_sizes
from dynfuse.ir.index import Index, Indices, flatten, unflatten, variable
from dynfuse.ir.terms import walk
from dynfuse.kernels.code import FAULT_FLAGS, KernelCode, Launch, Role, Schedule, SizeArgument
from dynfuse.kernels.emit import types
from dynfuse.kernels.emit.matrix_instructions import MATRIX_INSTRUCTIONS
from dynfuse.kernels.ptx_marks import HOPPER_MARK, OVERLAP_MARK, RESIDENT_MARK
from dynfuse.target import Target, TargetName, Workaround

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dynfuse", "kernels"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(
    HOPPER=HOPPER_MARK,
    MATRIX_INSTRUCTIONS=MATRIX_INSTRUCTIONS,
    OVERLAP_MARK=OVERLAP_MARK,
    RESIDENT_MARK=RESIDENT_MARK,
    Workaround=Workaround,
    component=types.component,
    vector_of=types.vector_of,
)

#: Half of what an int holds, which leaves room for tiles that overhang a tensor.
_LARGEST_NARROW_INDEX = 1 << 30
#: A kernel that moves fewer bytes gains more from an early start than from loads that may pass its stores.
_BRIEF_BYTES = 6 << 20


class Writer:
    def __init__(self, group: Group, target: Target, tiling: object) -> None:
        self.target = target
        self._tiling = tiling
        self._is_brief = typical(group.bytes_moved) < _BRIEF_BYTES
        self.index_type = (
            "int" if all(each < _LARGEST_NARROW_INDEX for each in _index_spans(group)) else "long"
        )
        self._is_written: dict[Tensor, bool] = {}
        self._functions: dict[str, str] = {}
        self._roles: dict[Tensor, Role] = {}
        self._faults: dict[str, int] = {}
        self._packs: list[Group] = []
        self._sizes: dict[tuple[Bounded, DType], str] = {}

    def argument(self, tensor: Tensor, written: bool = False) -> str:
        self._is_written[tensor] = written or self._is_written.get(tensor, False)
        return tensor.name

    def size(self, number: int) -> int | str:
        """A plain number as it is, and a run-time size in C. Like a literal, a small one is an int."""
        if not isinstance(number, Bounded):
            return number
        dtype = DType.I32 if self.index_type == "int" else DType.I64
        text = number.written(lambda factor: self.size_argument(number_of(factor), dtype))
        operand = text if text.isidentifier() else f"({text})"
        return (
            f"((int){operand})" if dtype is DType.I64 and max(-number.low, number.high) < 1 << 31 else operand
        )

    def size_argument(self, number: Bounded, dtype: DType) -> str:
        """The name of an argument that the host computes whole."""
        if dtype.is_integer and not dtype.lowest <= number <= dtype.highest:
            raise OpenSizeError(Question.VALUE, number)
        held = DType.I32 if dtype.itemsize < 4 else dtype  # as kernels hold every narrow integer
        return self._sizes.setdefault((number, held), f"size{len(self._sizes)}")

    def scratch(self, name: str, shape: Shape, dtype: DType) -> Tensor:
        return self._own(Tensor(f"{name}{len(self._roles)}", shape, dtype), Role.SCRATCH)

    def counters(self, count: int) -> None:
        """Add the argument `counters`, for `is_last_to_arrive`."""
        self._own(Tensor("counters", (count,), DType.I32), Role.COUNTERS)

    def _own(self, tensor: Tensor, role: Role) -> Tensor:
        self._roles[tensor] = role
        self.argument(tensor, written=True)
        return tensor

    def fault_flag(self, message: str) -> str:
        return f"{FAULT_FLAGS}[{self._faults.setdefault(message, len(self._faults))}]"

    def pack(
        self, shape: Shape, dtype: DType, body: Callable[[Indices], Expr], unrolled: Collection[int] = ()
    ) -> Tensor:
        """A tensor that the prepare stage computes from constants, for this kernel alone.

        The elements along the `unrolled` axes are computed together, and so share their loads.
        """
        tensor = Tensor(f"packed{len(self._packs)}", shape, dtype)
        domain = tuple(1 if axis in unrolled else size for axis, size in enumerate(shape))
        row = variable(ROW, rows := math.prod(domain))
        first, stores = unflatten(row, domain), []
        for shifts in itertools.product(
            *(range(size if axis in unrolled else 1) for axis, size in enumerate(shape))
        ):
            at = tuple(index + shift for index, shift in zip(first, shifts, strict=True))
            stores.append(Store(tensor, flatten(at, shape) if unrolled else row, body(at)))
        self._packs.append(Group(Stage.PREPARE, (), rows, 1, None, (), tuple(stores), {}))
        for size in run_time_sizes(rows, *(store.value for store in stores)):
            raise OpenSizeError(Question.VALUE, size)  # All the sizes of a range share what is prepared.
        return tensor

    def helper(self, macro: str, name: str, template: str = "emit/helpers.cl", **values: Any) -> str:
        """Define a function from one of a template's macros, once, and give its name."""
        if name not in self._functions:
            module = _TEMPLATES.get_template(template).module
            self._functions[name] = getattr(module, macro)(name, **values).strip()
        return name

    def macro(self, name: str, text: str) -> None:
        """Define a name for the hooks that follow."""
        self._functions[name] = f"#define {name} {text}"

    def hook(
        self, name: str, indices: Sequence[str], body: str, returns: str = "void", extra: str = ""
    ) -> None:
        """Define a function of the tensors, some index variables and any `extra` parameters."""
        parameters = ", ".join(filter(None, ["TENSORS", *(f"index_t {index}" for index in indices), extra]))
        self._functions[name] = f"INLINE {returns} {name}({parameters}) {{\n{textwrap.indent(body, '  ')}\n}}"

    def finish(
        self,
        template: str,
        schedule: Schedule,
        launches: Sequence[Launch],
        defines: Mapping[str, Any],
        **values: Any,
    ) -> KernelCode:
        """A template takes a run-time size only as one of its `defines`, which `size` has written."""
        for number in (*defines.values(), *values.values(), *(each.group_size for each in launches)):
            if isinstance(number, Bounded):
                raise OpenSizeError(Question.VALUE, number)
        if self._faults:
            self._own(Tensor(FAULT_FLAGS, (len(self._faults),), DType.I32), Role.FAULT_FLAGS)
        if self._sizes and len(self._is_written) + len(self._sizes) > self.target.max_arguments:
            raise OpenSizeError(Question.VALUE, next(iter(self._sizes))[0])
        # Work-items reach each other's partial sums, counters and flags, which `restrict` would deny.
        parameters = [
            f"global {'' if written else 'const '}{types.storage_type(tensor.dtype)} "
            f"*{'' if tensor in self._roles else 'unaliased '}{tensor.name}"
            for tensor, written in self._is_written.items()
        ]
        parameters += [
            f"const {types.storage_type(dtype)} {name}" for (_, dtype), name in self._sizes.items()
        ]
        source = _TEMPLATES.get_template(template).render(
            **defines,
            **values,
            target=self.target,
            is_hopper=self.target.name is TargetName.WGMMA,
            is_brief=self._is_brief,
            schedule=schedule,
            tiling=self._tiling,
            defines=defines,
            index_type=self.index_type,
            counts_arrivals=Role.COUNTERS in self._roles.values(),
            parameters=parameters,
            arguments=[*(tensor.name for tensor in self._is_written), *self._sizes.values()],
            functions=self._functions.values(),
        )
        for extension, words in (("cl_khr_fp64", ["double"]), ("cl_khr_fp16", ["_half", "(half)"])):
            if any(word in source for word in words):
                source = f"#pragma OPENCL EXTENSION {extension} : enable\n{source}"
        return KernelCode(
            schedule,
            source.rstrip() + "\n",
            tuple(launches),
            {tensor: self._roles.get(tensor, Role.TENSOR) for tensor in self._is_written},
            tuple(self._faults),
            tuple(self._packs),
            sizes=tuple(SizeArgument(*each) for each in self._sizes),  # type: ignore[arg-type]
        )


def _index_spans(group: Group) -> list[int]:
    offsets = [access.offset for access in group.loads] + [store.offset for store in group.stores]
    indices = (term for term in walk([*group.expressions, *offsets]) if isinstance(term, Index))
    spans = (sign * index.constant + index.high - index.low for index in indices for sign in (1, -1))
    return [group.rows * group.columns, *(tensor.size for tensor in group.tensors), *spans]
