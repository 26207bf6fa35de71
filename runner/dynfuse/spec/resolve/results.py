"""What a spec says of its states and its outputs, beyond their place in the graph."""

from dataclasses import dataclass
from pathlib import Path

from dynfuse.errors import Location


@dataclass(frozen=True)
class State:
    #: The tensor whose value it takes after each step.
    next: str
    #: A core state may be bound, and is returned. Any other stays on the device.
    is_core: bool
    location: Location


@dataclass(frozen=True)
class Shown:
    """A result's `show`."""

    #: The file that decodes it as text, as written. None for an image.
    tokenizer: str | None
    #: What that path is relative to.
    folder: Path
    location: Location
