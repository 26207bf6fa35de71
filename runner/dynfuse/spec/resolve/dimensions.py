"""Params that stand alone as dimensions, and so take their values from arrays."""

from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from string import Template

from dynfuse.errors import SpecError
from dynfuse.ir.dtypes import Shape
from dynfuse.spec.data.files import Files
from dynfuse.spec.data.sources import Source, open_source, with_tokenizer
from dynfuse.spec.language.constant_expressions import Params, constant, show
from dynfuse.spec.language.params import standing_alone, substitute
from dynfuse.spec.language.sections import Data
from dynfuse.spec.language.validation import validate
from dynfuse.spec.resolve.includes import Parts
from dynfuse.spec.resolve.inputs import UnboundError
from dynfuse.spec.yaml.nodes import YamlNode


def infer_dimensions(
    parts: Parts,
    given: Params,
    params: Params,
    bound: Mapping[str, Source],
    files: Files,
    skipped: Container[str],
    batch_size: str | None = None,
) -> tuple[dict[str, int], set[str]]:
    """Their values, and the names of those that bound arrays give.

    `given` are the params that the caller set, and `params` all that are known so far.
    The param that is the `batch_size` says nothing of how long a data set is.
    """
    inferable = parts.params.keys() - {batch_size}
    from_arrays: set[str] = set()
    found: dict[str, tuple[int, str]] = {}
    for key, node in parts.tensors.items():
        name = Template(key).safe_substitute(params)
        dimensions = [(axis, param) for axis, param in dimensions_of(node) if param in inferable]
        if not dimensions or name in skipped:
            continue
        shape = _shape_of_data(name, node, params, bound.get(name), files)
        if shape is None:
            continue
        written = node.nearest("shape")
        if len(shape) != len(written.value):
            cause = (
                f"tensor '{name}': its shape has rank {len(written.value)}, but its data's is {list(shape)}"
            )
            raise SpecError(cause, written.location)
        from_arrays.update(param for _, param in dimensions if name in bound)
        for axis, param in dimensions:
            extent, first = found.setdefault(param, (shape[axis], name))
            saying = f"the shape {list(shape)} of '{name}' makes the param '{param}' {shape[axis]}"
            if extent != shape[axis]:
                raise SpecError(
                    f"arrays disagree: {saying}, but '{first}' makes it {extent}", written.location
                )
            if param in given and not is_equal(given[param], extent):
                raise SpecError(f"{saying}, but it was set to {show(given[param])}", written.location)
    return {param: extent for param, (extent, _) in found.items()}, from_arrays


def refuse_missing_params(parts: Parts, params: Params) -> None:
    missing = [name for name, node in parts.params.items() if name not in params and node.is_null]
    inferable = {param: name for name, node in parts.tensors.items() for _, param in dimensions_of(node)}
    for name in sorted(missing, key=inferable.__contains__):
        cause, location = f"the param '{name}' has no default, and must be given", parts.params[name].location
        if name in inferable:
            raise UnboundError(f"{cause}, or an array bound to '{inferable[name]}'", location)
        raise SpecError(cause, location)


def dimensions_of(declaration: YamlNode) -> Iterator[tuple[int, str]]:
    shape = declaration.child("shape")
    for axis, extent in enumerate(shape.value if shape and isinstance(shape.value, list) else ()):
        if param := standing_alone(extent.value):
            yield axis, param


def _read_data(declaration: YamlNode, params: Params) -> Data | None:
    """Only that of a file or a text. A fault is met again, and reported, when the tensor itself is read."""
    node = declaration.child("data")
    if node and any(map(node.child, ("file", "files", "text"))):
        with suppress(SpecError):
            return validate(Data, substitute(node, params), node, "")
    return None


def _shape_of_data(
    name: str, declaration: YamlNode, params: Params, bound: Source | None, files: Files
) -> Shape | None:
    data, node = _read_data(declaration, params), declaration.nearest("data")
    try:
        source = bound or (data and open_source(data, node, name, 0, files))
        source = source and with_tokenizer(source, data, node, files)
        return source.as_declared(data, _last_extent(declaration, params)).shape if source else None
    except SpecError as error:
        # A dimension that lacks its value would hide this fault. The caller may yet bind a text's ids.
        refusal = UnboundError if data and data.text is not None and not bound else SpecError
        raise refusal(f"tensor '{name}': {error.cause}", node.location) from None


def _last_extent(declaration: YamlNode, params: Params) -> object:
    with suppress(SpecError):
        return constant(substitute(declaration.nearest("shape").value[-1], params))
    return None


def is_equal(value: object, extent: int) -> bool:
    with suppress(SpecError):
        value = constant(value)
    return isinstance(value, int | float) and value == extent
