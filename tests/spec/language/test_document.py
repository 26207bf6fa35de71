import math

import pytest

from dynfuse.spec import read_document, read_value
from tests.support.specs import document, load, refusal, values

SPEC = """\
name: größe
tensors:
  é: {data: {values: [1, 2]}}
  y: {memory: core}
operators:
  - y = é * 2
"""


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-5", 1e-5), ("010", 10), ("0x1f", 31), ("0o17", 15), ("-.inf", -math.inf), ("+.5", 0.5)],
        *[("on", "on"), ("no", "no"), ("1:3", "1:3"), ("2001-01-01", "2001-01-01"), ("'3'", "3")],
        *[("TRUE", True), ("~", None), ("", None), ("!!str 3", "3"), ("[1, a]", [1, "a"])],
    ],
)
def test_scalars_follow_yaml_1_2(text, value):
    assert read_value(text) == value
    assert type(read_value(text)) is type(value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    path = tmp_path / "naïve spec.yaml"
    path.write_text(f"---\n{SPEC}---\n", encoding, newline=newline)
    assert values(path) == {"y": [2, 4]}
    assert load(path).name == "größe"


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later():
    text = "[&a {p: 1, q: 1}, &b {q: 2, r: 2}, {p: 3, <<: [*a, *b]}]"
    assert read_value(text)[2] == {"p": 3, "q": 1, "r": 2}


@pytest.mark.parametrize(
    ("text", "place", "cause"),
    [
        (SPEC + "name: again", (7, 1), "duplicate key 'name': it first stands on line 1"),
        (SPEC + "expct: {}", (7, 1), "unknown key 'expct'; did you mean 'expect'?"),
        (SPEC + "version: 2\nnovelty: 1", (7, 10), "unknown version 2"),
        (SPEC + "---\nname: b", (8, 1), "one YAML document"),
        (SPEC + "seed: *a", (7, 7), "the alias *a"),
        (SPEC + "seed: !!python/name:os.system x", (7, 7), "tag"),
        (SPEC + "options: {fuse: maybe}", (7, 17), "options.fuse: should be true or false, not 'maybe'"),
        (SPEC + "expect: {reference: {rtl: 1}}", (7, 22), "did you mean 'rtol'?"),
        (SPEC + "expect: {reference: {rtol: -1}}", (7, 28), "expect.reference.rtol: should be greater"),
        (SPEC + "expect: {tensors: {yy: {values: 1}}}", (7, 20), "unknown tensor 'yy'; did you mean 'y'?"),
        (SPEC + "sweep: {batch: [1]}", (7, 9), "sweep: unknown param 'batch'"),
        (SPEC + "lock: {version: 3}", (7, 17), "lock: version: unknown version 3"),
        (SPEC.replace("  y:", "\ty:"), (4, 1), "not tabs"),
        (SPEC.replace("{memory", "{memroy"), (4, 7), "did you mean 'memory'?"),
        (SPEC.replace("core", "coer"), (4, 15), "did you mean 'core'?"),
        (SPEC.replace("core}", "core, dtype: flaot32}"), (4, 28), "unknown dtype 'flaot32'"),
        (SPEC.replace("core}", "core, shape: [3]}"), (4, 28), "declared as [3], but is [2]"),
        (SPEC.replace("core}", "core, shape: [2, -1]}"), (4, 32), "shape[1]: should be greater"),
        (SPEC.replace("core}", "core, shape: [true]}"), (4, 28), "should be a number, not true"),
        (SPEC.replace("core}", "core, constant: yes}"), (4, 31), "an operator writes it"),
        (SPEC.replace("core", "auxiliary"), (3, 3), "no output"),
        (SPEC.replace("y = ", "yy = "), (4, 6), "did you mean 'yy'?"),
        (SPEC.replace("é * 2", "rleu(é)"), (6, 9), "unknown operator 'rleu'; did you mean 'relu'?"),
        (SPEC.replace("é * 2", "2 * relu(éé)"), (6, 18), "unknown tensor 'éé'; did you mean 'é'?"),
        (SPEC.replace("é * 2", "sum(é, axs=0)"), (6, 9), "unknown attribute 'axs'; did you mean 'axis'?"),
        (SPEC + "  - y = é", (7, 5), "written twice (also on line 6)"),
        (
            SPEC + "  - {op: concat, inputs: é, output: z, axis: x}",
            (7, 46),
            "concat: axis: 'x' is no constant",
        ),
        (SPEC + "  - {op: cast, inputs: é, output: z}", (7, 5), "cast: 'to' is required"),
        (SPEC + "  - {op: relu, inputs: é, ouput: z}", (7, 27), "did you mean 'output'?"),
        (SPEC + "  - z = é[0: 1]", (7, 5), "quote"),
        (SPEC + '  - z = relu("a #b")', (7, 14), "quote all"),
        (SPEC + '  - "a.b" = é', (7, 11), "quote"),
        (SPEC.replace("\n  - y = é * 2", " [y = add(é, é)]"), (5, 22), "quote"),
        (SPEC.replace("name: ", "name:\xa0"), (2, 8), "line 1 has a no-break space"),
        ("- 1", (1, 1), "must be a mapping"),
        ("# nothing", (1, 1), "empty"),
    ],
)
def test_a_refusal_has_its_place_and_cause(text, place, cause):
    error = refusal(text)
    assert cause in error.cause
    assert (error.location.file, error.location.line, error.location.column) == ("test.yaml", *place)


def test_a_file_that_is_missing_or_not_text_is_named(tmp_path):
    (tmp_path / "latin.yaml").write_text(SPEC, "latin-1")
    message = str(refusal(tmp_path / "latin.yaml"))
    assert "latin.yaml: the file is not text in UTF-8 or UTF-16" in message
    assert message.endswith(f"at byte {SPEC.index('ß')}")
    assert "absent.yaml: cannot read the spec: No such file" in str(refusal(tmp_path / "absent.yaml"))


@pytest.mark.parametrize("fault", ["seed: 1\nseed: 2", "tensors: 5", "bogus: 1", "operators: [a, {"])
def test_the_header_of_a_refused_spec_is_readable(fault):
    text = f"name: n\ntags: slow\nsweep: {{a: [1, 2], b: 3}}\nexpect: {{error: costs $5}}\n{fault}"
    header = document(text).header()
    assert (header.name, header.tags, header.expected_error) == ("n", ("slow",), "costs $5")
    assert header.sweep == {"a": [1, 2], "b": [3]}
    assert refusal(text).location.line


def test_the_name_defaults_to_the_file_stem(tmp_path):
    assert read_document(tmp_path / "absent.yaml").header().name == "absent"


def test_flags_and_enumerated_values_in_any_spelling():
    spec = load(
        SPEC.replace("{memory: core}", "{memory: CORE, dtype: Float32}")
        + "  - {op: SUM, inputs: y, output: z, keepdims: Yes, stage: RUN}\noptions: {fuse: off, tf32: on}"
    )
    assert (spec.options.fuse, spec.options.tf32) == (False, True)
    assert spec.graph.tensors["z"].shape == (1,)
