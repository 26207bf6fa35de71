"""Checks plain data against a pydantic model, with the spec's spellings and with errors that have a place."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Annotated, Any, Literal, TypeVar, cast, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from dynfuse.errors import Location, SpecError, suggestion
from dynfuse.ir.bounded import Bounded, highest, lowest, require_values
from dynfuse.ir.dtypes import DType
from dynfuse.ir.sizes import is_symbolic, map_sizes
from dynfuse.spec.language.constant_expressions import constant, show
from dynfuse.spec.yaml.nodes import YamlNode

ModelT = TypeVar("ModelT", bound=BaseModel)

FLAGS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_WANTED = {
    **dict.fromkeys(("model_type", "dict_type"), "should be a mapping"),
    **dict.fromkeys(("list_type", "tuple_type"), "should be a list"),
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "should be a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "should be a number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "should be true or false"),
    "string_type": "should be text",
}


class FieldError(ValueError):
    """A fault in one field of a model: in its value, or in the key itself."""

    def __init__(self, field: str, cause: str, *, in_key: bool = False) -> None:
        super().__init__(cause)
        self.field = field
        self.in_key = in_key


class Model(BaseModel):
    """A part of a spec."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _read_spellings(cls, data: Any) -> Any:
        return _read_fields(cls, data, "key") if isinstance(data, dict) else data


def validate(model: type[ModelT], data: Any, node: YamlNode, subject: str) -> ModelT:
    """`subject` starts each cause, and `node` is where `data` was written."""
    try:
        if isinstance(data, dict) and not data:
            return cast(ModelT, _defaults(model))
        if issubclass(model, Model):
            require_values(data)
        else:
            data = _read_fields(model, data, "attribute")
            if sized := {key: value for key, value in data.items() if is_symbolic(value)}:
                return _with_run_time_sizes(model, data, sized)
        return model.model_validate(data)
    except FieldError as error:
        raise _field_refusal(error, [], node, subject) from None
    except ValidationError as error:
        raise _refusal(error.errors(), data, node, subject) from None


def _with_run_time_sizes(model: type[ModelT], data: dict[str, Any], sized: dict[str, Any]) -> ModelT:
    """What is valid at both ends of the ranges is valid between them."""

    def restored(valid: Any, given: Any) -> Any:
        if isinstance(valid, tuple):
            return tuple(map(restored, valid, given if isinstance(given, list | tuple) else [given]))
        if not isinstance(given, Bounded):
            return valid
        return given if type(valid) is float or (type(valid) is int and given.is_whole) else int(given)

    try:
        _, valid = (model.model_validate(map_sizes(end, data)) for end in (lowest, highest))
    except ValidationError:
        require_values(sized)
        raise
    return valid.model_copy(update={key: restored(getattr(valid, key), each) for key, each in sized.items()})


@cache
def _defaults(model: type[BaseModel]) -> BaseModel:
    """Most calls have no attributes, and models are frozen, so they share one instance."""
    return model.model_validate({})


def check_keys(node: YamlNode, known: Collection[str], subject: str) -> None:
    if not isinstance(node.value, dict):
        raise SpecError(f"{subject} must be a mapping, with keys such as 'operators'", node.location)
    for key in node.value:
        if key not in known:
            raise SpecError(unknown("key", key, known), node.key_location(key))


def unknown(kind: str, word: str, known: Collection[str]) -> str:
    """The cause for an unknown name, with the near miss, or else with the choices if they are few."""
    hint = suggestion(word, known)
    if not hint and 0 < len(known) <= 16:
        hint = f"; the choices are {', '.join(known)}"
    return f"unknown {kind} '{word}'{hint}"


@dataclass(frozen=True)
class _Accepted:
    """What may stand in a field, inside lists too."""

    types: frozenset[object]
    words: tuple[str, ...]
    #: Operators judge flags themselves, since a few take a value of any dtype.
    refuses_flags: bool

    def read(self, value: Any) -> Any:
        numeric = int in self.types or float in self.types
        if isinstance(value, list):
            return [self.read(item) for item in value]
        if isinstance(value, bool) and numeric and self.refuses_flags:
            raise ValueError(f"should be a number, not {str(value).lower()}")
        if value is None and "none" in self.words:
            return "none"
        if not isinstance(value, str):
            return value
        word = value.lower()
        if word in self.words:
            return word
        if bool in self.types and word in FLAGS:
            return FLAGS[word]
        if str in self.types:
            return str(value)
        if DType in self.types and word in (dtype.numpy.name for dtype in DType):
            return DType(word)
        if self.words and (not numeric or word.isidentifier()):
            raise ValueError(unknown("dtype" if DType in self.types else "value", value, self.words))
        return self._read_number(value) if numeric else value

    def _read_number(self, text: str) -> Any:
        try:
            number = constant(text)
        except SpecError as error:
            raise ValueError(f"{show(text)} is no constant expression: {error.cause}") from None
        return number if isinstance(number, str) else self.read(number)


@cache
def _accepted(model: type[BaseModel]) -> dict[str, _Accepted]:
    accepted = {}
    for name, field in model.model_fields.items():
        types: set[object] = set()
        words: list[str] = []
        pending: list[Any] = [field.annotation]
        for hint in pending:
            if get_origin(hint) is Literal:
                words += [choice for choice in get_args(hint) if isinstance(choice, str)]
                types |= {type(choice) for choice in get_args(hint) if not isinstance(choice, str)}
            elif get_args(hint):
                pending += get_args(hint)[:1] if get_origin(hint) is Annotated else get_args(hint)
            else:
                types.add(hint)
                if isinstance(hint, type) and issubclass(hint, Enum):
                    words += [member.value for member in hint]
        refuses_flags = issubclass(model, Model) and bool not in types
        accepted[field.alias or name] = _Accepted(frozenset(types), tuple(words), refuses_flags)
    return accepted


def _read_fields(model: type[BaseModel], data: dict[str, Any], kind: str) -> dict[str, Any]:
    accepted = _accepted(model)
    fields = {}
    for key, value in data.items():
        if key not in accepted:
            raise FieldError(key, unknown(kind, key, accepted), in_key=True)
        try:
            fields[key] = value if Any in accepted[key].types else accepted[key].read(value)
        except ValueError as error:
            raise FieldError(key, str(error)) from None
    return fields


def _refusal(errors: list[ErrorDetails], data: Any, node: YamlNode, subject: str) -> SpecError:
    """Each branch of a union fails on its own; those that got furthest into the data say what was meant."""
    paths = [_path_in(data, error["loc"]) for error in errors]
    rivals = [pair for pair in zip(paths, errors, strict=True) if pair[0][:1] == paths[0][:1]]
    path = max((path for path, _ in rivals), key=len)
    furthest = [error for other, error in rivals if other == path]
    for error in furthest:
        raised = error.get("ctx", {}).get("error")
        if isinstance(raised, FieldError):
            return _field_refusal(raised, path, node, subject)
        if raised is not None:
            return _error(subject, path, str(raised), node.nearest(*path).location)
        if error["type"] == "missing" and isinstance(error["input"], dict):
            return _error(subject, path, f"'{error['loc'][-1]}' is required", node.nearest(*path).location)
    wanted = dict.fromkeys(_wanted(error) for error in furthest)
    cause = f"{' or '.join(wanted)}, not {show(furthest[0]['input'])}".replace(" or should be", " or")
    return _error(subject, path, cause, node.nearest(*path).location)


def _wanted(error: ErrorDetails) -> str:
    if error["type"] == "missing":
        return "should be a longer list"
    return _WANTED.get(error["type"], error["msg"].removeprefix("Input ").replace(" after validation", ""))


def _path_in(data: Any, steps: tuple[str | int, ...]) -> list[str | int]:
    """The steps that lead into the data, without the names of union branches."""
    path = []
    for step in steps:
        if step in (range(len(data)) if isinstance(data, list) else data if isinstance(data, dict) else ()):
            path.append(step)
            data = data[step]
    return path


def _field_refusal(error: FieldError, path: list[str | int], node: YamlNode, subject: str) -> SpecError:
    if error.in_key:
        return _error(subject, path, str(error), node.nearest(*path).key_location(error.field))
    return _error(subject, [*path, error.field], str(error), node.nearest(*path, error.field).location)


def _error(subject: str, path: list[str | int], cause: str, location: Location) -> SpecError:
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
    return SpecError(": ".join(part for part in (subject, field, cause) if part), location)
