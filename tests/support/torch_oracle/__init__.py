"""A second oracle: every operator in PyTorch, written from the manual, with no code from dynfuse.

It has its own defaults, shapes and dtypes. Floats are computed in f64, and rounded to f32 after each operator
unless they are f64, and to f16 or bf16 at casts and in outputs. Integers are computed in i64, then wrapped.
"""

from typing import NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
import torch

from tests.support.torch_oracle.integers import DTYPES, signed
from tests.support.torch_oracle.operators import FUNCTIONS
from tests.support.torch_oracle.unsigned import U64_FUNCTIONS

#: The positions of conditions, indices and masks, whose dtypes are their own.
_INDEPENDENT = {
    **{name: [1] for name in ("gather", "gather_elements", "gather_nd", "scatter_elements", "scatter_nd")},
    **{name: [0] for name in ("where", "random_uniform", "random_normal")},
    "dropout": [1],
    "unpool": [1],
    "attention": [3, 4],
    "attention_backward": [4, 6, 7, 8],
    "update": [2, 3],
    "batch_norm_training": [1, 2],
    "cross_entropy": [1],
    "quantized": [1],
    "quantize": [1, 2],
    "dequantize": [0, 2],
}
#: Optional inputs that cases give by keyword: a null for the one that they skip, and those after it.
_OPTIONAL = {
    "layer_norm": ["scale", "bias"],
    "instance_norm": ["scale", "bias"],
    "dequantize": ["zero", "offset"],
    "attention": ["mask", "offset"],
    "attention_backward": ["mask", "offset", "dlse"],
}
_NARROW_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.uint16)


class _Value(NamedTuple):
    #: In f64, i64 or bool. A u64 is the i64 with the same bits.
    tensor: torch.Tensor
    dtype: torch.dtype


def outputs_of(spec, arrays):
    """The results of a spec whose operators are mappings, in order, that each list their outputs."""
    results = [name for entry in spec["operators"] for name in entry["output"]]
    return _run(*_steps_of(spec, arrays), results)


def differentiable(spec, arrays):
    """Every tensor of such a spec, with autograd following its float inputs."""
    steps, arrays = _steps_of(spec, arrays)
    values = {name: _from_array(array) for name, array in arrays.items()}
    for value in values.values():
        value.tensor.requires_grad_(value.dtype.is_floating_point)
    for step in steps:
        operator, inputs, results, _ = step
        if operator == "grad":
            y, *xs = (values[name].tensor for name in inputs)
            found = torch.autograd.grad(y.sum(), xs, create_graph=True, materialize_grads=True)
            values |= {name: _Value(each, each.dtype) for name, each in zip(results, found, strict=True)}
        else:
            _evaluated([step], values, ())
        # A result that is one of its inputs, or that depends on none, can have a gradient of its own too.
        for name in results:
            if values[name].dtype.is_floating_point:
                values[name] = values[name]._replace(tensor=values[name].tensor.clone().requires_grad_())
    return {name: value.tensor for name, value in values.items()}


def _steps_of(spec, arrays):
    steps = []
    inline = {name: each for name, each in spec["tensors"].items() if "data" in each}
    arrays = arrays | {name: np.array(each["data"]["values"], each["dtype"]) for name, each in inline.items()}
    for entry in spec["operators"]:
        attributes = dict(entry)
        operator, inputs, results = map(attributes.pop, ("op", "inputs", "output"))
        named = [attributes.pop(role) for role in _OPTIONAL.get(operator, ()) if role in attributes]
        attributes |= _identity(operator, spec.get("seed", 0), results[0])
        steps.append((operator, [*inputs, *named], results, attributes))
    return steps, arrays


def evaluate(graph, arrays):
    """A graph's outputs, given its inputs and constants. Its seed is 0."""
    steps = []
    for operation in graph.operations_for(graph.outputs):
        operator = operation.operator
        inputs = [getattr(each, "value", each) for each in operation.inputs]
        attributes = {key: getattr(operator, key) for key in operator.model_fields_set}
        attributes |= _identity(operator.name, 0, operation.name)
        steps.append((operator.name, inputs, operation.outputs, attributes))
    return _run(steps, arrays, graph.outputs)


def _identity(operator, seed, name):
    return {"identity": f"{seed}/{name}"} if operator.startswith(("random_", "dropout")) else {}


def _run(steps, arrays, outputs):
    values = _evaluated(steps, {name: _from_array(array) for name, array in arrays.items()}, outputs)
    return {name: _to_array(values[name]) for name in outputs}


def _evaluated(steps, values, outputs):
    for operator, inputs, results, attributes in steps:
        operands = [values[each] if isinstance(each, str) else each for each in inputs]
        for name, value in zip(results, _apply(operator, operands, attributes), strict=True):
            values[name] = _stored(*value) if name in outputs else value
    return values


def _apply(name, operands, attributes):
    own = _INDEPENDENT.get(name, [])
    partners = [each for at, each in enumerate(operands) if at not in own and isinstance(each, _Value)]
    dtype = partners[0].dtype if partners else torch.float32
    if name == "cast" and not partners:  # The cast is a number's only rounding.
        (number,) = operands
        dtype = torch.float64 if isinstance(number, float) else torch.int64 if number < 0 else torch.uint64
    if name in ("full", "one_hot") and not partners:
        dtype = torch.int64 if name == "one_hot" else DTYPES[attributes.get("dtype") or "f32"]
    tensors = [
        each.tensor if isinstance(each, _Value) else _number(each, None if at in own else dtype)
        for at, each in enumerate(operands)
    ]
    functions = FUNCTIONS | U64_FUNCTIONS if dtype is torch.uint64 else FUNCTIONS
    result = functions[name](*tensors, **attributes)
    match name:
        case "cast":
            return [_stored(result, DTYPES[attributes["to"]])]
        case "quantize":
            return [_Value(result.long(), result.dtype)]
        case "dequantize" if attributes.get("to"):
            return [_computed(result, DTYPES[attributes["to"]])]
        case "full" if attributes.get("dtype"):
            return [_stored(result, DTYPES[attributes["dtype"]])]
        case "arange" | "one_hot" | "argmax_pool":
            return [_computed(result, DTYPES[attributes.get("dtype", "i64")])]
        case "argmax" | "argmin" | "size":
            return [_Value(result, torch.int64)]
        case "sum" | "prod" | "l1_norm" | "sum_square" | "cumsum" | "cumprod" if dtype in _NARROW_INTEGERS:
            return [_Value(result, torch.int64)]
        case "sort" | "top_k":
            return [_computed(result[0], dtype), _Value(result[1], torch.int64)]
        case "attention" if attributes.get("logsumexp"):
            return [
                _computed(result[0], dtype),
                _computed(result[1], torch.promote_types(dtype, torch.float32)),
            ]
        case "batch_norm_training":
            wide = torch.promote_types(dtype, torch.float32)
            return [_computed(result[0], dtype), *(_computed(each, wide) for each in result[1:])]
        case "cross_entropy":
            return [_computed(result, torch.promote_types(dtype, torch.float32))]
        case "split" | "attention_backward":
            return [_computed(each, dtype) for each in result]
    return [_computed(result, result.dtype if torch.bool in (dtype, result.dtype) else dtype)]


def _number(number, dtype):
    """With no dtype, the number is kept exactly."""
    if number is None:
        return None
    if isinstance(number, float) or (dtype and dtype.is_floating_point):
        tensor = torch.tensor(number, dtype=torch.float64)
    else:
        tensor = torch.tensor(number if isinstance(number, bool) else signed(number))
    return _computed(tensor, dtype).tensor if dtype else tensor


def _stored(tensor, dtype):
    wide = torch.float64 if dtype.is_floating_point else torch.bool if dtype is torch.bool else torch.int64
    return _Value(tensor.to(dtype).to(wide), dtype)


def _computed(tensor, dtype):
    is_half = dtype in (torch.float16, torch.bfloat16)
    return _Value(_stored(tensor, torch.float32 if is_half else dtype).tensor, dtype)


def _from_array(array):
    dtype = getattr(torch, array.dtype.name)
    # PyTorch and NumPy exchange no bf16.
    return _stored(
        torch.from_numpy(array.astype(np.float64 if dtype.is_floating_point else array.dtype)), dtype
    )


def _to_array(value):
    return value.tensor.numpy().astype(str(value.dtype).removeprefix("torch."))
