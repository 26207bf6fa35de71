"""`dynfuse run`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dynfuse.cli import flags
from dynfuse.errors import SpecError


def run(
    specs: Annotated[
        list[Path],
        Argument(
            metavar="SPEC",
            help="Specs, folders of them, .onnx models, or language models' checkpoints.",
        ),
    ],
    params: flags.Set = None,
    sweep: Annotated[list[str] | None, Option(metavar="NAME=V1,V2", help="Run once for each value.")] = None,
    inputs: flags.Input = None,
    steps: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Take this many steps, or fewer if the spec's 'until' holds."),
    ] = None,
    device: flags.Device = None,
    target: flags.Target = None,
    launcher: Annotated[
        str | None,
        Option(metavar="L", help="Force opencl or cuda. Default: DYNFUSE_LAUNCHER, else the best."),
    ] = None,
    check: Annotated[bool, Option("--check", help="Compare every output with the NumPy reference.")] = False,
    keep: flags.Keep = None,
    no_fuse: flags.NoFuse = False,
    tune: Annotated[
        bool, Option("--tune", help="Search for the fastest kernels, and remember them.")
    ] = False,
    tuning: flags.Tuning = None,
    save_tuning: Annotated[
        Path | None, Option(metavar="FILE", help="Save the tuned configurations, for --tuning.")
    ] = None,
    repeat: Annotated[int | None, Option(min=1, metavar="N", help="Timed runs after the warm-up.")] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder. Default: a new outputs/NAME/TIMESTAMP/.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Run only what is missing from --out, and go on from its checkpoints.")
    ] = False,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Spread the runs over a Ray cluster; 'local' starts one.")
    ] = None,
    update_expected: Annotated[
        bool, Option("--update-expected", help="Record outputs as the files that the specs expect.")
    ] = False,
    no_save: Annotated[bool, Option("--no-save", help="Leave out outputs.npz.")] = False,
    as_json: flags.Json = False,
) -> int:
    """Compile, run and check specs.

    Exit status: 0 passed; 1 an expectation failed; 2 a bad spec, input or usage, or too large for the
    device; 3 no device, or a build or device failure.
    """
    from dynfuse.cli.batch import Batch
    from dynfuse.experiments.jobs import RunOptions, find_specs, jobs_of
    from dynfuse.experiments.store import outdated
    from dynfuse.pipeline import read_target
    from dynfuse.runtime import read_launcher
    from dynfuse.tuning import read_tuning

    with outdated.on_refusal(out):
        if resume and out is None:
            raise SpecError("--resume needs the --out of the runs to resume")
        if update_expected and (resume or cluster):
            raise SpecError(
                "--update-expected runs every point here, so it cannot go with --resume or --cluster"
            )
        overrides = flags.read_overrides(params, inputs, keep, no_fuse, sweep, check, steps)
        options = RunOptions(
            # The variable is read here, since a cluster's workers would not see it.
            device=device or os.environ.get("DYNFUSE_DEVICE"),
            target=read_target(target),
            tune=tune,
            tuning=read_tuning(tuning) if tuning else {},
            repeat=repeat,
            recording=update_expected,
            saves_outputs=not no_save,
            launcher=read_launcher(launcher),
        )
        batch = Batch([jobs_of(path, overrides) for path in find_specs(specs)], options, out)
        batch.run(cluster, resume, writes_texts=not as_json)
    batch.save_aggregates(save_tuning)
    return batch.show(as_json)
