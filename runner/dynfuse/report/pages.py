"""HTML pages: each is one file, with its scripts and styles inside."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup
from rich.filesize import decimal

from dynfuse.experiments.records import Report
from dynfuse.report import text

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dynfuse.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_FILTERS = (text.duration, text.figure, text.spread, text.counted, text.assignments)
_TEMPLATES.filters |= {function.__name__: function for function in _FILTERS} | {"bytes": decimal}


def report_page(report: Report, sources: Mapping[str, str]) -> str:
    """`sources` are by `KernelRecord.source_file`."""
    kinds = text.operator_kinds(report)
    return render("report.html.jinja", title=report.name, report=report, sources=sources, kinds=kinds)


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values, asset=_asset)


@cache
def _asset(name: str) -> Markup:
    return Markup(files("dynfuse.report").joinpath(name).read_text(encoding="utf-8"))
