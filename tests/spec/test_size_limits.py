import pytest

from dynfuse.graph import GraphBuilder
from dynfuse.spec import size_limits
from tests.support.specs import load, refusal, with_operators


def test_a_long_chain_in_reverse_order():
    chain = [{"op": "neg", "inputs": [f"t{index}"], "output": f"t{index + 1}"} for index in range(10_000)]
    graph = load(with_operators("y = t10000", *reversed(chain), "t0 = x")).graph
    assert len(graph.operations) == 10_002


def test_a_long_formula_over_many_inputs():
    tensors = {f"a{index}": {"shape": [3], "dtype": "f32"} for index in range(1000)}
    graph = load(with_operators("y = " + " + ".join([*tensors] * 10), tensors=tensors)).graph
    assert (len(graph.operations), len(graph.inputs)) == (9999, 1001)


def test_the_deepest_formula_in_the_deepest_block():
    deep = "y = " + "relu(" * (size_limits.NESTING - 1) + "x" + ")" * (size_limits.NESTING - 1)
    blocks = {
        f"b{level}": {
            "inputs": "x",
            "output": "y",
            "operators": [f"y = b{level - 1}(x)" if level > 1 else deep],
        }
        for level in range(1, size_limits.BLOCK_DEPTH + 1)
    }
    graph = load(with_operators(f"y = b{size_limits.BLOCK_DEPTH}(x)", blocks=blocks)).graph
    assert len(graph.operations) == size_limits.NESTING - 1


def doubling(first, step):
    return {"p0": first} | {f"p{level + 1}": step(f"p{level}") for level in range(30)}


def block(formula):
    return {"inputs": ["x"], "operators": [formula], "output": "y"}


ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(40)
)
ITSELF = {}
ITSELF["tensors"] = ITSELF
RUNAWAYS = {
    "aliases": ALIASES,
    "lists": "tensors: " + "[" * 500,
    "mapping in itself": ITSELF,
    "digits": "seed: " + "9" * 5000,
    "brackets": with_operators("y = " + "(" * 5000 + "x" + ")" * 5000),
    "signs": with_operators("y = " + "-" * 5000 + "x"),
    "formula": with_operators("y = x" + " + 1" * 300_000),
    "power": with_operators("y = x * 9**9**9"),
    "product": with_operators("y = x * (2**1000 * 2**1000)"),
    "text": with_operators("y = x", params=doubling("ab", lambda name: f"${name}${name}")),
    "list": with_operators("y = x", params=doubling(1, lambda name: [f"${name}"] * 2)),
    "repeat": with_operators("y = f(x, repeat=10**12)", blocks={"f": block("y = -x")}),
    "nested repeats": with_operators(
        "y = g(x, repeat=1000)", blocks={"f": block("y = -x"), "g": block("y = f(x, repeat=1000)")}
    ),
    "blocks": with_operators(
        "y = p30(x)", blocks=doubling(block("y = -x"), lambda name: block(f"y = {name}({name}(x))"))
    ),
    "rank": with_operators("y = x", tensors={"z": {"shape": [1] * 9}}),
}


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_spec_is_refused(name):
    assert "limit" in refusal(RUNAWAYS[name]).cause


OVER = size_limits.OPERATIONS + 1
TOO_MANY = {
    "formula": with_operators("y = x" + " + x" * OVER),
    "repeated formula": with_operators("y = f(x, repeat=1000)", blocks={"f": block("y = x" + " + 1" * 101)}),
    "two repeats": with_operators(
        "t = f(x, repeat=$n)",
        {"op": "f", "inputs": "t", "output": "y", "repeat": "$n"},
        blocks={"f": block("y = x")},
        params={"n": OVER // 2 + 1},
    ),
    "a block's param": with_operators(
        "y = g(g(x, n=60000))",
        blocks={"f": block("y = -x"), "g": block("y = f(x, repeat=$n)") | {"params": {"n": 50000}}},
    ),
    "terms": with_operators("y = f(x, repeat=4001)", blocks={"f": block("y = x + (1" + "+1" * 500 + ")")}),
}


@pytest.mark.parametrize("name", TOO_MANY)
def test_too_large_an_expansion_is_refused_before_anything_is_built(name, monkeypatch):
    monkeypatch.setattr(GraphBuilder, "add_operation", lambda *_: pytest.fail("an operator was built"))
    assert "limit" in refusal(TOO_MANY[name]).cause


def test_folded_numbers_and_skipped_blocks_are_no_operators(monkeypatch):
    monkeypatch.setattr(size_limits, "OPERATIONS", 4)
    blocks = {
        "scale": {"inputs": ["x", "k"], "operators": ["y = x * sqrt(k + k * k - x.shape[0])"], "output": "y"},
        "long": block("y = x" + " + x" * 9),
    }
    spec = with_operators("y = long(scale(x, 2 + 1, repeat=3), repeat=0)", blocks=blocks)
    assert len(load(spec).graph.operations) == 4


@pytest.mark.parametrize(
    ("limit", "text", "line"),
    [
        ("VALUES", "params:\n" + "".join(f"  p{index}: 'a'\n" for index in range(999)), 101),
        ("VALUES", "params:\n  p: " + str([[1, 2]] * 40), 2),
        ("VALUES", "params:\n  p:" + "\n  - 1" * 101, 101),
        ("OPERATIONS", "operators:" + "\n- {op: neg, inputs: [x], output: y}" * 999, 102),
    ],
    ids=["mapping", "flow", "block", "operators"],
)
def test_a_long_file_is_refused_where_it_passes_the_limit(limit, text, line, monkeypatch):
    monkeypatch.setattr(size_limits, limit, 100)
    monkeypatch.setattr(size_limits, "OPERATIONS", 100)
    error = refusal(text)
    assert ("limit of 100 " in error.cause, error.location.line) == (True, line)


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "huge.yaml").open("wb") as file:
        file.truncate(size_limits.FILE_BYTES + 1)
    assert "size limit" in refusal(tmp_path / "huge.yaml").cause
