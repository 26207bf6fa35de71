"""`dynfuse compare`."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dynfuse.cli import flags
from dynfuse.errors import SpecError


def compare(
    first: Annotated[Path, Argument(metavar="RUN", help="The baseline: the folder of a run or a sweep.")],
    second: Annotated[Path, Argument(metavar="RUN", help="The folder to compare with it.")],
    max_slowdown: Annotated[
        str | None, Option(metavar="RATIO", help="How much longer the second may take: 1.1, or 10%.")
    ] = None,
    rtol: Annotated[float | None, Option(min=0, help="Default: the looser of the outputs' defaults.")] = None,
    atol: Annotated[
        float | None, Option(min=0, help="Default: rtol times the first's root mean square.")
    ] = None,
    as_json: flags.Json = False,
) -> int:
    """Show what differs between two runs or sweeps.

    Exit status 1 if outputs differ beyond tolerance, or the second is slower than --max-slowdown allows
    and beyond the spread of the samples.
    """
    from dynfuse.cli.output import as_data, print_json
    from dynfuse.experiments.diagnose import comparison
    from dynfuse.report.comparison import show_comparison
    from dynfuse.report.text import make_console
    from dynfuse.spec.language.sections import Tolerance

    if not all(math.isfinite(margin or 0) for margin in (rtol, atol)):
        raise SpecError("--rtol and --atol must be finite")
    limit = None if max_slowdown is None else _read_ratio(max_slowdown)
    found = comparison.compare(first, second, Tolerance(rtol=rtol, atol=atol), limit)
    if as_json:
        print_json(as_data(found))
    else:
        show_comparison(make_console(), found)
    return int(found.status == "failed")


def _read_ratio(text: str) -> float:
    with suppress(ValueError):
        if (ratio := 1 + float(text[:-1]) / 100 if text.endswith("%") else float(text)) > 0:
            return ratio
    raise SpecError(f"--max-slowdown takes a ratio such as 1.1, or a percentage such as 10%, not '{text}'")
