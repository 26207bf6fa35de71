"""Collects specs as tests. pytest loads this at every start, so the compiler is imported only for a spec."""

import re
from pathlib import Path

import pytest

_GRAPH_KEY = re.compile(
    rb"""(^(\xef\xbb\xbf)?|[{,]\s*)["']?(tensors|operators|include|language_model)["']?\s*:""", re.MULTILINE
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("dynfuse")
    group.addoption("--dynfuse-device", metavar="D", help="the device for specs, as dynfuse-run's --device")
    group.addoption("--dynfuse-target", metavar="T", help="the schedule for specs, as dynfuse-run's --target")
    parser.addini("dynfuse_specs", "folders whose YAML specs are tests, whatever their names", type="paths")


def pytest_configure(config: pytest.Config) -> None:
    for folder in config.getini("dynfuse_specs"):
        if not folder.is_dir():
            raise pytest.UsageError(f"dynfuse_specs: there is no such folder as {folder}")
        searched = (config.invocation_params.dir / argument for argument in config.args)
        if config.args_source is config.ArgsSource.TESTPATHS and not any(
            map(folder.is_relative_to, searched)
        ):
            config.args.append(str(folder))


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix.lower() not in (".yaml", ".yml"):
        return None
    is_named = parent.session.isinitpath(file_path)
    # A run folder holds a lock, which is a spec but no test.
    in_folder = file_path.name != "spec.lock.yaml" and any(
        file_path.resolve().is_relative_to(folder.resolve())
        for folder in parent.config.getini("dynfuse_specs")
    )
    if not (in_folder or is_named or file_path.name.startswith("test_")):
        return None
    # Without its zero bytes, the ASCII in UTF-16 is plain ASCII.
    content = file_path.read_bytes().replace(b"\0", b"").lstrip(b"\xfe\xff")
    if not _GRAPH_KEY.search(content):
        return None

    from dynfuse.pytest_plugin.items import SpecFile, is_spec

    return SpecFile.from_parent(parent, path=file_path) if in_folder or is_spec(file_path) else None
