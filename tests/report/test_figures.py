"""What the pages are worked out from. No browser is needed."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynfuse.experiments.jobs import Overrides, jobs_of
from dynfuse.report.bottlenecks import Budget
from dynfuse.report.flow import Flow
from dynfuse.report.labels import short_labels
from dynfuse.report.layers import repeated_layers
from dynfuse.report.memory import Pool, lasting_buffers
from dynfuse.report.pages import report_page
from tests.support.kernels import spec_of
from tests.support.reports import gpu_report
from tests.support.specs import SPECS


def report_of(spec, kernel_us=5, run_us=100):
    return gpu_report(spec, lambda kernel: kernel_us, run_us)[0]


def test_a_label_keeps_what_tells_a_name_apart():
    parts = itertools.product(range(12), ["query", "key", "value"])
    names = [f"/model/encoder/layer.{layer}/attention/self/{role}/MatMul_output_0" for layer, role in parts]
    label = short_labels([*names, "y"])[names[-2]]
    assert "layer.11" in label and "key" in label and len(label) <= 30


@settings(derandomize=True, deadline=None)
@given(st.sets(st.text("ab/._1…\n", max_size=80), max_size=12))
def test_no_two_labels_are_equal(names):
    assert len(set(short_labels(names).values())) == len(names)


@pytest.mark.parametrize(
    ("keys", "layers"),
    [
        ("", []),
        ("abcdefg", []),
        ("xaaay", []),
        ("xabcabcabcaby", [["abc"] * 3]),
        ("aaaaaxbcbcbc", [["a"] * 5, ["bc"] * 3]),
        ("aabaabaab", [["aab"] * 3]),
    ],
)
def test_repeated_layers_are_found(keys, layers):
    found = repeated_layers(list(keys))
    assert [[keys[each.start : each.stop] for each in stretch] for stretch in found] == layers


@pytest.mark.parametrize(
    "path", sorted((SPECS / "regression").glob("state-*.yaml")), ids=lambda path: path.stem
)
def test_the_kinds_of_memory_add_up(path):
    report = report_of(jobs_of(path, Overrides())[0].resolve())
    lasting = sum(buffer.bytes for buffers in lasting_buffers(report).values() for buffer in buffers)
    assert lasting + Pool(report).bytes == report.memory.core_bytes + report.memory.auxiliary_bytes


def test_a_concatenation_in_place_joins_its_writers_to_its_readers():
    formulas = "p = a @ a", "q = a @ b", "both = concat(p, q, axis=1)", "y = both @ c"
    report = report_of(spec_of("a: f32[64, 64]; b: f32[64, 64]; c: f32[128, 64]", *formulas))
    flow = Flow(report)
    names = [f"[{box.tensor.name}]" if box.tensor else report.kernels[box.kernel].name for box in flow.boxes]
    edges = {f"{names[source]} {names[reader]}" for source, reader in flow.edges}
    assert edges == {"[a] p", "[a] q", "[b] q", "p [both]", "q [both]", "[both] y", "[c] y", "y [y]"}


def test_tf32_has_half_the_rate_of_f16():
    spec = spec_of("a: f32[4096, 4096]", "y = a @ a", options={"tf32": True})
    assert Budget(report_of(spec, 1000, 1000)).least_us == pytest.approx(2 * 4096**3 / 400e6)


@pytest.mark.parametrize("codes", ["int", "e4m3"])
def test_codes_have_twice_the_rate_of_f16(codes):
    spec = spec_of("a: u8[4096, 4096]", f"x = dequantize(a, 2, format={codes})", "y = linear(x, x)")
    assert Budget(report_of(spec, 1000, 1000)).least_us == pytest.approx(2 * 4096**3 / 1600e6)


def test_savings_and_the_least_time_add_up_to_the_run():
    spec = spec_of("a: f16[2048, 2048]", "h = a @ a", "y = softmax(h)")
    for run_us in (50, 100, 200):
        budget = Budget(report_of(spec, 40, run_us))
        savings = sum(map(budget.saving_us, budget.alike))
        assert budget.least_us + savings + budget.between_us == pytest.approx(run_us)


def test_one_disturbed_timing_among_identical_kernels_is_no_gap():
    formulas = "b = a @ a", "c = b @ a", "d = c @ a", "e = d @ a", "y = softmax(e)"
    times = {"c": 5000, "y": 400}
    spec = spec_of("a: f32[1024, 1024]", *formulas)
    budget = Budget(gpu_report(spec, lambda kernel: times.get(kernel.name, 50), 600)[0])
    assert (budget.alike[0].typical.kernel.name, budget.kernels_us) == ("y", 600)


def test_attention_over_a_cache_claims_no_share_of_a_limit():
    spec = spec_of(
        "q: f16[1, 8, 1, 64]; k: f16[1, 8, 65536, 64]; at: i64[]",
        "y = attention(q, k, k, offset=at, causal=true)",
    )
    page = report_page(*gpu_report(spec, lambda kernel: 5, 5))
    assert "its true gap is unknown" in page and "stays in a cache" not in page


@pytest.mark.parametrize("time_us", [0.0, None])
def test_kernels_without_a_time_have_a_page(time_us):
    page = report_page(*gpu_report(spec_of("x: f32[8]", "y = exp(x)"), lambda kernel: time_us, 5))
    assert "not measured" in page
