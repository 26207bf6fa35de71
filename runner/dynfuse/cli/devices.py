"""`dynfuse devices`."""

from dynfuse.cli import flags


def devices(as_json: flags.Json = False) -> None:
    """List the OpenCL devices, the best first."""
    from rich.filesize import decimal

    from dynfuse.cli.output import as_data, print_json
    from dynfuse.experiments.store.make_records import describe_device
    from dynfuse.report.text import counted, make_console, say
    from dynfuse.runtime import list_devices, open_device

    found = list_devices()
    if not found:
        open_device()  # Its error says what to install.
    if as_json:
        print_json([{"index": index, **as_data(describe_device(info))} for index, info in enumerate(found)])
        return
    console = make_console()
    for index, info in enumerate(found):
        size = f"{counted(info.compute_units, 'compute unit')}, {decimal(info.memory)}"
        details = f"{info.name}: {size}\n{info.platform}, driver {info.driver}"
        say(console, f"{index} {info.type}", details, "bold", width=6)
