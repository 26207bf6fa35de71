import numpy as np
import pytest
from typer.testing import CliRunner

import dynfuse
from benchmarks.__main__ import app
from benchmarks.measure.generation.sizes import Sizes
from benchmarks.results import Results
from benchmarks.rows.table import LLAMA, ROWS

torch = pytest.importorskip("torch")

TINY = {
    "layers": 2,
    "width": 128,
    "heads": 4,
    "key_heads": 2,
    "hidden_width": 256,
    "vocabulary": 320,
    "keys": 40,
    "context": 80,
}


def uncompiled(function):
    return function


@pytest.mark.parametrize(("name", "published"), [("135m", 134_515_008), ("1b", 1_235_814_400)])
def test_models_have_their_published_number_of_parameters(name, published):
    assert Sizes.of(ROWS[name], {}).model.parameters == published


@pytest.mark.parametrize("name", ["1b", "1b_8bit", "1b_4bit"])
def test_the_peer_gives_the_reference_logits_but_not_if_it_forgets_its_cache(name):
    from benchmarks.measure.generation.peer import checked_decoder
    from benchmarks.measure.generation.peer_model import attentions
    from benchmarks.rows.samples import CheckError

    _, check = checked_decoder(Sizes.of(ROWS[name], TINY), "cpu", uncompiled)
    for attention in attentions("cpu", uncompiled).values():
        assert check(attention) < 0.02
    with pytest.raises(CheckError, match="logits are off"):
        check(lambda q, keys, values: attention(q, keys[:, :, -1:], values[:, :, -1:]))


def test_a_row_is_checked_timed_and_profiled(tmp_path):
    pytest.importorskip("tokenizers")
    sizes = [f"--set={name}={size}" for name, size in (TINY | {"layers": 1}).items()]
    arguments = ["run", "1b_4bit", "--device=cpu", "--peers=recorded", f"--out={tmp_path}", *sizes]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    (run,) = Results.read(tmp_path / "results.json").rows["1b_4bit"].values()
    assert run.time_us > 0
    assert run.error_share < 0.5
    assert "attention" in (tmp_path / "details.txt").read_text()


def test_tokens_from_other_rotary_angles_fail_their_row(tmp_path):
    pytest.importorskip("tokenizers")
    from benchmarks.measure.generation.checkpoint import Checkpoint
    from benchmarks.measure.generation.steps import check_generated, llama_params
    from benchmarks.rows.samples import CheckError

    sizes = Sizes.of(ROWS["1b"], TINY)
    checkpoint = Checkpoint.draw(sizes.model)
    checkpoint.write(tmp_path)
    prompt = np.arange(8)[None]

    def check(**changes):
        params = llama_params(sizes, tmp_path) | {"new_tokens": 16} | changes
        tokens = dynfuse.run_reference(LLAMA, {"tokens": prompt}, params)["token"]
        return check_generated(checkpoint, prompt, tokens.reshape(1, -1))

    assert check() < 0.5
    with pytest.raises(CheckError, match="of 16 tokens miss"):
        check(theta=100)
