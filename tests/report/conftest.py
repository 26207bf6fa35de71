"""Two browsers, and the runs whose pages they open. Each is made once."""

import functools
import json
import os

import pytest

from dynfuse.cli.app import main
from tests.support.byte_tokenizer import save_byte_tokenizer
from tests.support.commands import write
from tests.support.regression import SLOPE

SPECS = {
    "small": """
        tensors:
          x: {shape: [64, 64], data: {random: normal}}
          w: {shape: [64, 64], constant: true, data: {random: normal}}
          y: {}
          turned: {}
        operators: ["h = relu(linear(x, w))", "y = softmax(h)", "turned = transpose(x, perm=[1, 0])"]
        expect: {reference: true}
    """,
    # 81 layers of 4 kernels, with names that differ only in the middle.
    "network": """
        tensors: {x: {shape: [16, 32], data: {random: normal}}, y: {}}
        blocks:
          layer:
            inputs: [x]
            tensors: {w: {shape: [32, 32], constant: true, data: {random: normal, std: 0.1}}}
            operators:
              - normalised_along_each_row = layer_norm(x)
              - first_projection_of_the_layer = linear(normalised_along_each_row, w) + 1
              - weights_of_the_columns = softmax(first_projection_of_the_layer, axis=0)
              - y = x + linear(weights_of_the_columns, w)
            output: y
        operators:
          - hidden_state_of_the_encoder = layer(x, repeat=81)
          - y = sum(hidden_state_of_the_encoder, axis=1)
    """,
    # Only the exponential rounds otherwise than the reference does.
    "failed": """
        tensors:
          x: {shape: [4096], data: {random: normal}}
          doubled: {materialize: true, memory: auxiliary}
          y: {}
        operators: [doubled = x * 2, halved = doubled / 2, grown = exp(halved), y = -grown]
        expect: {reference: {rtol: 0, atol: 0}}
    """,
    "sweep": """
        params: {rows: 1, most: 1}
        sweep: {rows: [4096, 8, 512, -1], most: [1, 0]}
        tensors: {x: {shape: [$rows, 512], data: {fill: 1}}, y: {}}
        operators: [y = softmax(x)]
        expect: {max_kernels: $most}
    """,
    "loop": """
        steps: 26
        tensors:
          code: {shape: [1], dtype: i64, data: {values: [97]}, memory: auxiliary, next: following}
          heat: {shape: [8, 8], memory: auxiliary, next: picture}
          letter: {record: true, show: {text: tokenizer.json}}
          picture: {show: image}
        operators: [letter = code * 1, following = code + 1, picture = heat + 0.03]
    """,
    "training": SLOPE,
    "training sweep": SLOPE + "    sweep: {rate: [100, 0.001, 0.01]}",
}


@pytest.fixture(scope="session", params=["chromium", "firefox"])
def opened_browser(request):
    from tests.support import browser as browsers  # The other tests here need no Selenium.

    with getattr(browsers, request.param)() as opened:
        yield opened


@pytest.fixture
def browser(opened_browser):
    opened_browser.log.clear()
    yield opened_browser
    opened_browser.evaluate("0")
    assert opened_browser.log == []


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    @functools.cache
    def run(name):
        folder = tmp_path_factory.mktemp(name)
        save_byte_tokenizer(folder / "tokenizer.json")
        spec = write(folder / f"{name}.yaml", SPECS[name])
        main(
            [
                "run",
                str(spec),
                "--device",
                os.environ.get("DYNFUSE_TEST_CPU", "cpu"),
                "--out",
                str(folder / "o"),
            ]
        )
        return folder / "o"

    return run


@pytest.fixture
def visit(browser, run_folder):
    """Opens the page of one of `SPECS`, and gives its report, unless it is a sweep."""

    def visit(name, **window):
        folder = run_folder(name)
        browser.visit(folder / ("summary.html" if "sweep" in name else "report.html"), **window)
        return None if "sweep" in name else json.loads((folder / "report.json").read_text())

    return visit
