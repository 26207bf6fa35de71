"""What several commands print."""

import json

from dynfuse.experiments.records import Record, Refusal
from dynfuse.report.terminal import show_error
from dynfuse.report.text import make_console


def as_data(record: Record) -> dict[str, object]:
    """By way of text, since only there does pydantic spell an infinity as JSON allows."""
    data: dict[str, object] = json.loads(record.model_dump_json())
    return data


def print_json(data: object) -> None:
    print(json.dumps(data, indent=1))


def show_refusal(refusal: Refusal, as_json: bool) -> None:
    if as_json:
        print_json(as_data(refusal))
    else:
        show_error(make_console(stderr=True), refusal.error)
