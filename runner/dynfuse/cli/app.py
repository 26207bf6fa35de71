"""The `dynfuse` and `dynfuse-run` programs: their commands, and how errors end them."""

import gc
import io
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Annotated

import typer

from dynfuse.cli import compare, devices, explain, import_model, init, run
from dynfuse.errors import DynfuseError, SpecError

_INTERRUPTED = 130
#: Imports and graphs make many objects that live on, and searching them for cycles delays the first result.
_OBJECTS_PER_COLLECTION = 50_000


def _new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]}
    )


app, run_app = _new_app(), _new_app()
for command in (run.run, explain.explain, compare.compare, devices.devices, init.init):
    app.command()(command)
app.command("import")(import_model.import_model)
run_app.command()(run.run)


@app.callback(invoke_without_command=True)
def _overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A tensor-fusion compiler: YAML in, fused OpenCL kernels out."""
    if context.invoked_subcommand is None:
        print(f"dynfuse {metadata.version('dynfuse')}" if version else context.get_help())


def main(arguments: Sequence[str] | None = None) -> int:
    return _invoke(app, "dynfuse", arguments)


def run_main(arguments: Sequence[str] | None = None) -> int:
    return _invoke(run_app, "dynfuse-run", arguments)


def _invoke(program: typer.Typer, name: str, arguments: Sequence[str] | None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    as_json = "--json" in (sys.argv[1:] if arguments is None else arguments)
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        status: int = typer.main.get_command(program).main(arguments, name, standalone_mode=False) or 0
    except typer.TyperException as error:
        return _refuse(SpecError(f"{error.format_message()} (see --help)"), as_json)
    except DynfuseError as error:
        return _refuse(error, as_json)
    finally:
        gc.set_threshold(*thresholds)
    if status == _INTERRUPTED:
        print("interrupted; the runs that had finished are saved", file=sys.stderr)
    return status


def _refuse(error: DynfuseError, as_json: bool) -> int:
    from dynfuse.cli.output import show_refusal
    from dynfuse.experiments.records import Refusal

    refusal = Refusal.of(error)
    show_refusal(refusal, as_json)
    return refusal.exit_status
