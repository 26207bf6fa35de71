"""The specs that draw tokens, against NumPy."""

import numpy as np
import pytest

import dynfuse
from dynfuse.models import SPECS

ROWS, STEPS = 16, 64


def pipeline(name, placement, vocabulary):
    spec = {"include": [str(SPECS / f"{name}.yaml")], "invariant": {"rows": ROWS}}
    return dynfuse.compile(spec, {"vocabulary": vocabulary}, **placement)


def chances(logits, temperature=1, top_k=None, top_p=1):
    """As transformers filters them. Of equal logits, the first is the likelier."""
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    if top_p < 1:
        weights *= np.cumsum(weights) - weights < top_p * weights.sum()
    result = np.zeros(len(logits))
    result[order] = weights / weights.sum()
    return result


@pytest.fixture
def vocabulary(placement):
    """No multiple of a block. A GPU gets GPT-2's, whose sort and sums are split."""
    if placement["target"] == "mma" and placement["device"] != "gpu":
        pytest.skip("it has the kernels of portable")
    return 50_257 if placement["device"] == "gpu" else 288


def test_the_floor_is_the_least_likely_token_that_the_filters_keep(placement, vocabulary):
    logits = np.random.default_rng(0).normal(0, 4, (ROWS, vocabulary)).astype(np.float32)
    logits[::2] = logits[::2].round()
    settings = [(t, k, p) for t in (0.5, 1.3) for k, p in [(1, 1), (7, 1), (vocabulary, 1), (40, 0.6)] * 2]
    settings[4:8] = [(1, vocabulary, p) for p in (1e-9, 0.5, 0.9, 0.97)]
    temperature, top_k, top_p = np.array(settings).T
    inputs = {"logits": logits, "sharpness": 1 / temperature, "top_k": top_k.astype(int), "tail": 1 - top_p}
    floors = pipeline("filters", placement, vocabulary).run(inputs)
    for row, each, logit, token in zip(logits, settings, *floors.values(), strict=True):
        kept = (row > logit) | (row == logit) & (np.arange(vocabulary) <= token)
        assert (kept == (chances(row, *each) > 0)).all(), each


def test_tokens_are_drawn_as_often_as_their_chances_say(placement, vocabulary):
    logits = np.full(vocabulary, -30, np.float32)
    likely = np.linspace(0, vocabulary - 1, 24).astype(int)
    logits[likely] = np.random.default_rng(1).normal(0, 1.2, len(likely)).round(1)
    logits[likely[[5, 6, -1]]] = logits.max() + 0.5
    sampling = pipeline("sampling", placement, vocabulary)

    def drawn(temperature, floor=(-np.inf, -1)):
        same = {"sharpness": 1 / temperature if temperature else np.inf, "positions": 5, "limits": 9}
        same |= {"floor_logits": floor[0], "floor_tokens": floor[1]}
        inputs = {name: np.full(ROWS, each) for name, each in same.items()}
        loop, tokens = sampling.loop(inputs | {"logits": np.tile(logits, (ROWS, 1))}), []
        for burst in range(4 if temperature else 1):
            results = loop.run({"seeds": np.arange(ROWS) << 32}, steps=STEPS)
            tokens.append(results["drawn"])
            wanted = np.log(chances(logits))[tokens[burst]]
            np.testing.assert_allclose(results["log_probabilities"], wanted, atol=1e-5)
            assert (results["tokens"][:, 0] == tokens[burst][:, 4]).all() and (results["starts"] == 9).all()
        return np.bincount(np.ravel(tokens), minlength=vocabulary)

    assert np.flatnonzero(drawn(0)).tolist() == [likely[5]]
    for temperature, top_k in [(1, None), (0.6, None), (1.7, 9), (1, 2)]:
        last = np.argsort(-logits, kind="stable")[(top_k or 0) - 1]
        counts = drawn(temperature, (logits[last], last))
        expected = chances(logits, temperature, top_k) * counts.sum()
        assert not counts[expected < 1e-3].any()
        assert (abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all(), (temperature, top_k)
