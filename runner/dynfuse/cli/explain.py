"""`dynfuse explain`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dynfuse.cli import flags


def explain(
    spec: Annotated[Path, Argument(metavar="SPEC", help="A spec, an .onnx model or a language model.")],
    params: flags.Set = None,
    inputs: flags.Input = None,
    device: flags.Device = None,
    target: flags.Target = None,
    keep: flags.Keep = None,
    no_fuse: flags.NoFuse = False,
    tuning: flags.Tuning = None,
    source: Annotated[bool, Option("--source", help="Print each kernel's OpenCL C.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Show a spec's kernels, and why they are apart, without running it.

    With --target and no --device, it needs no device. Of a sweep, it shows the first point.
    """
    from dynfuse.cli.output import as_data, print_json
    from dynfuse.experiments.jobs import RunOptions, jobs_of
    from dynfuse.experiments.run.explaining import explain_job
    from dynfuse.experiments.run.outcomes import as_dynfuse_errors
    from dynfuse.pipeline import read_target
    from dynfuse.report.terminal import show_explanation
    from dynfuse.report.text import make_console
    from dynfuse.tuning import read_tuning

    forced, choices = read_target(target), read_tuning(tuning) if tuning else {}
    with as_dynfuse_errors():
        job = jobs_of(spec, flags.read_overrides(params, inputs, keep, no_fuse))[0]
        explanation, sources = explain_job(job, RunOptions(device, forced, tuning=choices))
    if as_json:
        print_json(as_data(explanation) | ({"sources": sources} if source else {}))
    else:
        show_explanation(make_console(), explanation, sources if source else {})
