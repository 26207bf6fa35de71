"""Params: their values, and their substitution into the rest of a spec."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from graphlib import CycleError, TopologicalSorter
from string import Template
from typing import Any

from dynfuse.errors import Location, SpecError
from dynfuse.ir.bounded import require_values
from dynfuse.ir.sizes import is_symbolic
from dynfuse.spec.language.constant_expressions import Computed, Params, check_size, evaluate, look_up
from dynfuse.spec.language.syntax import FormulaError, parse_expression
from dynfuse.spec.yaml.nodes import YamlNode


@contextmanager
def placed(node: YamlNode, subject: str = "") -> Iterator[None]:
    """Gives the node's location to errors that have none, and starts their causes with `subject`."""
    try:
        yield
    except SpecError as error:
        error.location = error.location or node.location
        if subject:
            error.cause = f"{subject}: {error.cause}"
        raise


def escaped(text: str) -> str:
    """Safe from the substitution of params."""
    return text.replace("$", "$$")


def standing_alone(value: object) -> str | None:
    """The param's name, if the value is exactly `$name`."""
    match = Template.pattern.fullmatch(value) if isinstance(value, str) else None
    return match and (match["named"] or match["braced"])


def check_param_name(name: str, location: Location) -> None:
    if not (name.isascii() and name.isidentifier()):
        raise SpecError(f"'{name}' cannot name a param: use ASCII letters, digits and underscores", location)


def substitute(node: YamlNode, params: Params) -> Any:
    """The node as plain data, with every `$name` replaced."""
    value = node.value
    if isinstance(value, list):
        return [substitute(child, params) for child in value]
    if isinstance(value, dict):
        return {key: substitute(child, params) for key, child in named_entries(node, value, params).items()}
    if not isinstance(value, str) or "$" not in value:
        return value
    with placed(node):
        if name := standing_alone(value):
            return look_up(name, params)
        if any(is_symbolic(params.get(name)) for name in Template(value).get_identifiers()):
            with suppress(SpecError):
                return evaluate(parse_expression(value), params)
        return _with_outcome(substitute_text(value, params), value, params)


def uses_params(node: YamlNode) -> bool:
    return any("$" in text for text in _texts(node))


def uses_param(node: YamlNode, name: str) -> bool:
    return any(name in text and name in Template(text).get_identifiers() for text in _texts(node))


def uses_sizes(node: YamlNode, params: Params) -> bool:
    """Whether a param in it is a run-time size, or is computed from one."""
    return any(is_symbolic(params.get(name)) for name in _references(node))


def named_entries(owner: YamlNode, entries: Mapping[str, YamlNode], params: Params) -> dict[str, YamlNode]:
    """The entries, with params substituted in their keys."""
    if not any("$" in key for key in entries):
        return dict(entries)
    named = {}
    for key, node in entries.items():
        with placed((owner.keys or {}).get(key, node)):
            name = substitute_text(key, params)
            if name in named:
                raise SpecError(f"duplicate key '{name}'")
        named[name] = node
    return named


def substitute_text(text: str, params: Params) -> str:
    if "$" not in text:
        return text
    template = Template(text)
    if not template.is_valid():
        raise SpecError(f"a '$' in {text[:60]!r} starts no param's name; write '$$' for the sign itself")
    uses = [match["named"] or match["braced"] for match in template.pattern.finditer(text)]
    require_values([params.get(name) for name in uses if name])
    values = {name: str(look_up(name, params)) for name in template.get_identifiers()}
    check_size([values[name] for name in uses if name])
    return template.substitute(values)


def _with_outcome(text: str, template: str, params: Params) -> str:
    with suppress(FormulaError):
        code = parse_expression(template)
        computed = Computed(text)
        try:
            computed.outcome = evaluate(code, params)
        except SpecError as error:
            computed.outcome = SpecError(error.cause)
        return computed
    return text


def resolve_params(defaults: Mapping[str, YamlNode], given: Params, outer: Params) -> dict[str, Any]:
    """The given values and the other defaults, which may refer to each other and to `outer`.

    A default that is null, or rests on one that is, is left out.
    """
    needs = {
        name: {used for used in _references(node) if used in defaults and (used != name or name not in outer)}
        for name, node in defaults.items()
        if name not in given
    }
    try:
        order = list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = error.args[1]
        cause = f"params refer to each other in a cycle: {' -> '.join(cycle[:20])}"
        raise SpecError(cause, defaults[cycle[0]].location) from None
    values = dict(given)
    visible: Params = ChainMap(values, outer)  # type: ignore[arg-type]
    for name in order:
        if name in needs and not defaults[name].is_null and all(used in values for used in needs[name]):
            with placed(defaults[name]):
                values[name] = check_size(substitute(defaults[name], visible))
    return {name: values[name] for name in defaults if name in values}


def _references(node: YamlNode) -> Iterator[str]:
    return (name for text in _texts(node) for name in Template(text).get_identifiers())


def _texts(node: YamlNode) -> Iterator[str]:
    """The keys and values in which a param may stand."""
    if isinstance(node.value, str):
        yield node.value
    elif isinstance(node.value, dict):
        for key, child in node.value.items():
            yield key
            yield from _texts(child)
    elif isinstance(node.value, list):
        for child in node.value:
            yield from _texts(child)
