"""HTML pages: each is one file, with its scripts and styles inside.

Everything is worked out here and written by the templates. The scripts only lay out the graph and respond.
"""

from base64 import b64encode
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import jinja2
from markupsafe import Markup
from rich.filesize import decimal

from dynfuse.experiments.records import Report
from dynfuse.report import plots, text
from dynfuse.report.bottlenecks import Budget
from dynfuse.report.catalogue import Catalogue
from dynfuse.report.flow import Flow
from dynfuse.report.memory import Pool, lasting_buffers
from dynfuse.report.roofline import Roofline

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dynfuse.report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    # Folding constants would take longer than a page takes to write.
    optimized=False,
)
#: The page links to the file of a larger one.
_MOST_PICTURE_BYTES = 32 << 20
_FILTERS = (
    text.duration,
    text.figure,
    text.spread,
    text.counted,
    text.assignments,
    text.rate,
    text.percent,
    text.size_range,
    text.score,
    text.batching,
    text.finishes,
    text.excerpt,
    text.printable_prose,
    plots.training_line,
)
_TEMPLATES.filters |= {function.__name__: function for function in _FILTERS}
_TEMPLATES.filters |= {"bytes": decimal, "share_of": lambda part, whole: f"{100 * part / (whole or 1):.3f}%"}


def report_page(
    report: Report,
    sources: Mapping[str, str],
    pictures: Mapping[str, bytes] | None = None,
    summary_link: str | None = None,
) -> str:
    """`sources` are by `KernelRecord.source_file`, and `pictures` by tensor."""
    embedded = {
        name: f"data:image/png;base64,{b64encode(png).decode()}"
        for name, png in (pictures or {}).items()
        if len(png) <= _MOST_PICTURE_BYTES
    }
    budget, ceilings = Budget(report), report.device and report.device.ceilings
    return render(
        "report.html.jinja",
        title=report.name,
        report=report,
        summary_link=summary_link,
        pictures=embedded,
        plot_of=plots.plot_of_run,
        catalogue=Catalogue(report),
        budget=budget,
        roofline=Roofline(budget.limits.values(), ceilings) if ceilings and budget.limits else None,
        flow=Flow(report),
        pool=Pool(report),
        lasting=lasting_buffers(report),
        sources=_by_line([sources[kernel.source_file] for kernel in report.kernels]),
    )


def _by_line(sources: list[str]) -> dict[str, object]:
    """Kernels have most of their lines in common, so the page holds each line once."""
    lines: dict[str, int] = {}
    numbered = [[lines.setdefault(line, len(lines)) for line in source.split("\n")] for source in sources]
    return {"lines": list(lines), "kernels": numbered}


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(template).render(values, asset=_asset)


@cache
def _asset(name: str) -> Markup:
    return Markup(files("dynfuse.report").joinpath(name).read_text(encoding="utf-8"))
