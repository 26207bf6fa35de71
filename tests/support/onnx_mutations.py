"""Damages valid models at random: `python -m tests.support.onnx_mutations COUNT` lists what goes wrong."""

import copy
import random
import sys
import traceback
from collections import Counter
from functools import cache

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from dynfuse import SpecError
from dynfuse.onnx_import.importer import import_model
from dynfuse.spec import Definition, read_document
from tests.support.onnx_suite import arrays, node_tests

_NUMBERS = (0, 1, -1, 2, 3, -7, 99, 2**31, 2**63 - 1, -(2**63))
_DTYPES = ("float32", "float16", "float64", "int64", "int32", "uint8", "bool")


@cache
def _single_nodes():
    return [test for test in node_tests() if "expanded" not in test.name]


def _with_constants(test, rng):
    """Its small inputs mostly become initializers, as sizes and axes are in real models."""
    model = copy.deepcopy(test.model)
    for declared, x in list(zip(model.graph.input, arrays(test.data_sets[0][0]), strict=True))[1:]:
        if isinstance(x, np.ndarray | np.generic) and x.size <= 16 and rng.random() < 0.9:
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(x), declared.name))
    return model


def _input(model, rng):
    tensor = rng.choice(model.graph.input).type.tensor_type
    match rng.randrange(4):
        case 0:
            tensor.elem_type = rng.randrange(18)
        case 1:
            del tensor.shape.dim[rng.randrange(2) :]
        case 2:
            tensor.shape.dim.add(dim_value=2)
        case 3:
            rng.choice(tensor.shape.dim).dim_value = rng.choice((0, 1, 7, 2**62))


def _initializer(model, rng):
    tensor = rng.choice(model.graph.initializer)
    x = numpy_helper.to_array(tensor)
    if rng.random() < 0.15:
        tensor.dims.append(rng.choice((-1, 3)))
        return
    with np.errstate(all="ignore"):
        filled = np.full(x.shape, rng.choice((*_NUMBERS, np.nan, np.inf))).astype(x.dtype)
        changed = (x.astype(rng.choice(_DTYPES)), x[None], x.ravel()[1:], np.append(x, x), filled, filled)
    tensor.CopyFrom(numpy_helper.from_array(rng.choice(changed), tensor.name))


def _attribute(model, rng):
    node = rng.choice(model.graph.node)
    name, declared = rng.choice(sorted(onnx.defs.get_schema(node.op_type).attributes.items()))
    values = {
        "INT": rng.choice(_NUMBERS),
        "INTS": rng.choices(_NUMBERS, k=rng.randrange(1, 5)),
        "FLOAT": rng.choice((0.0, -1.0, np.nan, np.inf)),
        "STRING": rng.choice((b"", b"other", b"\xff")),
        "TENSOR": numpy_helper.from_array(np.ones(rng.randrange(3))),
    }
    value = values.get(declared.type.name) if rng.random() < 0.9 else rng.choice(list(values.values()))
    others = [each for each in node.attribute if each.name != name]
    del node.attribute[:]
    node.attribute.extend([*others, *([] if value is None else [helper.make_attribute(name, value)])])


def _connections(model, rng):
    node = rng.choice(model.graph.node)
    names = rng.choice((node.input, node.input, node.output))
    at = rng.randrange(len(names) + 1)
    names[at : at + rng.randrange(2)] = rng.choice(([], [""], ["other"], [model.graph.input[0].name]))


def _opset(model, rng):
    model.opset_import[0].version = rng.randrange(5, 26)


def _symbol(model, rng):
    rng.choice(rng.choice(model.graph.input).type.tensor_type.shape.dim).dim_param = rng.choice("nm")


def _byte(model, rng):
    content = bytearray(model.SerializeToString())
    content[rng.randrange(len(content))] = rng.randrange(256)
    model.CopyFrom(onnx.load_from_string(bytes(content)))


def mutant(seed):
    rng = random.Random(seed)
    test = rng.choice(_single_nodes())
    model, wanted = _with_constants(test, rng), rng.randrange(1, 3)
    while wanted:
        change = rng.choice(
            (_input, _initializer, _attribute, _attribute, _connections, _opset, _symbol, _byte)
        )
        # The model may have no part of that kind.
        try:
            change(model, rng)
            wanted -= 1
        except (DecodeError, IndexError, NotImplementedError, TypeError, ValueError, onnx.defs.SchemaError):
            pass
    return model


def fault(model):
    """None if the importer refuses it, or writes a spec that holds."""
    try:
        imported = import_model(model)
    except SpecError:
        return None
    try:
        Definition(read_document(imported.spec(default=1))).resolve()
    except SpecError as error:
        return None if imported.params else f"its spec is refused: {error.cause}"
    return None


if __name__ == "__main__":
    seen = Counter()
    for seed in range(int(sys.argv[1])):
        model = mutant(seed)
        try:
            cause = fault(model)
        except Exception:
            cause = traceback.format_exc(-2)
        seen[kind := cause and cause.splitlines()[-1][:45]] += 1
        if cause and seen[kind] == 1:
            print(seed, model.graph.name, cause)
    print(f"{seen[None]} of {seen.total()} are sound")
