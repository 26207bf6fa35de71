"""A hash that is equal for equal graphs, targets and options, in any process."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Set
from enum import Flag
from functools import cache

import numpy as np
from pydantic import BaseModel

from dynfuse.errors import Location
from dynfuse.ir.bounded import Bounded


def fingerprint(*parts: object) -> str:
    """Of plain data, dataclasses and models. Every field counts, but for places in a spec's text."""
    return hashlib.sha256(json.dumps(parts, default=_plain, check_circular=False).encode()).hexdigest()


def _plain(value: object) -> object:
    """What JSON has no form for. It tells 1, 1.0 and true apart, and 0.0 from -0.0, as `==` does not."""
    if isinstance(value, Location):
        return None
    if isinstance(value, Bounded):
        return {"size": value.text}
    kind: type = type(value)
    if (names := _field_names(kind)) is not None:
        return kind.__name__, [getattr(value, name) for name in names]
    match value:
        case BaseModel():
            return type(value).__name__, vars(value), value.__pydantic_private__
        case Mapping():
            return dict(value)
        case Set():
            return sorted(value)
        case Flag():
            return value.value
        case np.generic():
            return value.item()
    raise TypeError(f"{type(value).__name__} has no fingerprint")


@cache
def _field_names(kind: type) -> list[str] | None:
    return [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None
