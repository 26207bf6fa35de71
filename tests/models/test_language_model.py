"""`dynfuse.LanguageModel`, and the scheduler behind it."""

import gc
import itertools
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import dynfuse
from dynfuse.models import steps
from dynfuse.models.checkpoint import open_checkpoint
from dynfuse.models.pages import PAGE
from dynfuse.models.plans import Plans
from dynfuse.models.scheduler import Scheduler, Work
from dynfuse.models.settings import ModelSettings, Sampling
from dynfuse.pipeline.engine import Engine
from dynfuse.runtime import Executor, Workload, open_device
from dynfuse.runtime.execution.constant_store import ConstantStore
from tests.support.byte_tokenizer import END
from tests.support.checkpoints import CONFIGS, START, VOCABULARY, log_probabilities, save_checkpoint
from tests.support.invariance import compiled, complete, differences, fresh, random_requests

SETTINGS = {"batch": 5, "context": 150, "precision": "f32"}
PROMPTS = ["Hello", "A long way. " * 8, "A long way. " * 7 + "No.", "x" * 31, "日本語", "b", "c"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def model(folder):
    return dynfuse.LanguageModel(folder, device="cpu", **SETTINGS)


@pytest.fixture
def work(model):
    model._generator = fresh(model._generator)
    return model._generator.scheduler.work


def test_greedy_tokens_and_their_log_probabilities_are_those_of_transformers(model, folder):
    for prompt, completion in zip(PROMPTS[:4], model.generate(PROMPTS, new_tokens=40), strict=False):
        ids = [START, *prompt.encode()]
        wanted = log_probabilities(folder, ids + completion.tokens)[len(ids) - 1 : -1]
        assert completion.tokens == wanted.argmax(-1).tolist()
        np.testing.assert_allclose(completion.log_probabilities, wanted.max(-1), atol=1e-4)
        assert completion.text == bytes(x for x in completion.tokens if x < END).decode(errors="replace")


def test_a_completion_has_the_bits_that_it_has_alone(folder, placement):
    is_emulated = placement["target"] != "cpu" and placement["device"] != "gpu"
    if is_emulated and placement["target"] == "portable":
        pytest.skip("the test under CUDA runs these kernels")
    precision = "f32" if placement["target"] in ("cpu", "portable") else "bf16"
    generator = compiled(folder, placement, **SETTINGS | {"precision": precision})
    requests = random_requests(generator, *((6, 3) if is_emulated else (40, 12)))
    assert differences(generator, requests) == []
    needed = sum(-(-len(prompt) // 32) for prompt, _ in requests)
    assert generator.scheduler.work.prefill_rows < 2 * needed, "no page was shared"


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "settings"),
    [*((each, {}) for each in CONFIGS), ("llama", {"batch": 1}), ("llama", {"bits": 4, "batch": 8})],
)
def test_each_of_200_completions_has_the_bits_that_it_has_alone_on_a_gpu(family, settings, tmp_path):
    try:
        open_device("gpu")
    except dynfuse.DeviceError as error:
        pytest.skip(error.cause)
    generator = compiled(save_checkpoint(tmp_path, family), {"device": "gpu"}, context=512, **settings)
    assert differences(generator, random_requests(generator, 200, 40)) == []


def test_the_three_kinds_of_prompt(model):
    chat = [{"role": "user", "content": "Hi"}]
    ids = [START, *b"user: Hi", END, *b"assistant: "]
    one, *others = model.generate([chat, ids, np.array(ids, np.uint16)], new_tokens=5, temperature=1)
    assert others == [one, one]
    assert len({x.text for x in model.generate(iter(["Hi", [START, *b"Hi"]]), new_tokens=9)}) == 1
    assert model.generate([]) == []


def test_draws_follow_the_seed_and_the_filters(model):
    def tokens(**keywords):
        return model.generate(["Hello"], new_tokens=12, **keywords)[0].tokens

    assert len({tuple(tokens(temperature=1, seed=seed)) for seed in (0, 0, 1, -1, 2**70)}) == 4
    assert tokens(temperature=1, top_k=10**30) == tokens(temperature=1)
    narrowest = [{"temperature": 3, "top_k": 1}, {"temperature": 3, "top_p": 1e-9}, {"temperature": 1e-300}]
    assert [tokens(**each) for each in narrowest] == [tokens(top_p=0.5)] * 3


def test_how_completions_finish(model):
    completions = model.generate([[token] for token in range(30)], new_tokens=40, temperature=1e300)
    assert {each.finish for each in completions} == {"end", "length"}
    for each in completions:
        assert END not in each.tokens[:-1]
        assert (each.tokens[-1] == END) if each.finish == "end" else (len(each.tokens) == 40)
    full = model.generate([[1] * 149, [1] * 140])
    assert [(len(each.tokens), each.finish) for each in full] == [(1, "length"), (10, "length")]


def test_a_stream_gives_the_text_of_generate_and_both_stop(model):
    firsts = (model.generate(["Hello"], 1, temperature=1, seed=seed)[0].tokens[0] for seed in range(20))
    seed = next(seed for seed, token in enumerate(firsts) if token < 128)
    keywords = {"new_tokens": 60, "temperature": 1, "seed": seed}
    (whole,) = model.generate(["Hello"], **keywords)
    pieces = list(model.stream("Hello", **keywords))
    assert "".join(pieces) == whole.text and pieces[0] == chr(whole.tokens[0]) and all(pieces)
    stop = re.findall("[ -~]{2}", whole.text)[1]
    (cut,) = model.generate(["Hello"], stop=[stop, "never"], **keywords)
    assert (cut.text, cut.finish) == (whole.text.partition(stop)[0], "stop")
    assert cut.tokens == whole.tokens[: len(cut.tokens)] and cut.tokens[-1] == ord(stop[1])
    assert "".join(model.stream("Hello", stop=stop, **keywords)) == cut.text


def test_prompts_are_packed_and_a_later_turn_reads_only_its_new_pages(model, work):
    chat = [{"role": "user", "content": "Tell me more. " * 6}]
    model.generate([chat, chat, "Hello"], new_tokens=1)
    assert work == Work(prefill_steps=1, prefill_rows=4 + 1 + 1)
    chat += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
    model.generate([chat], new_tokens=1)
    assert work == Work(prefill_steps=2, prefill_rows=6 + 2)


def test_a_sequence_that_ends_makes_room_for_the_next(model, work):
    requests = [([at], Sampling(50 if at == 0 else 2)) for at in range(21)]
    assert len(complete(model._generator, requests)[0].tokens) == 50
    assert work.decoding_steps == 49


def test_a_burst_ends_with_a_sequence_only_if_others_are_waiting(model):
    scheduler = fresh(model._generator).scheduler
    sequences = [model._generator.sequence([1], Sampling(count)) for count in (3, 40)]
    scheduler._step_seconds, scheduler._admitted = 0.001, sequences
    assert scheduler._next_burst(sequences) == 8
    scheduler._waiting.append(model._generator.sequence([2], Sampling()))
    assert scheduler._next_burst(sequences) == 3


def test_pages_are_cleared_before_their_first_use(folder, monkeypatch):
    generator = compiled(folder, {"device": "cpu"}, **SETTINGS)
    requests = random_requests(generator, 12, 4)
    wanted, chains = complete(fresh(generator), requests), generator.scheduler._chains
    for tensor, variable in chains.cache.items():
        variable.write(np.full(tensor.shape, np.nan, np.float32))
    monkeypatch.setattr(steps, "_CLEARED_AT_ONCE", 4)
    chains.reset()
    assert complete(generator, requests) == wanted
    assert all(np.isfinite(each.read()[: 8 * PAGE]).all() for each in chains.cache.values())


def test_a_sequence_waits_for_pages(model, work):
    """Each of these needs all the pages of a context, and the cache has room for six."""
    prompts = [[at] * 3 for at in range(8)]
    alone = [model.generate([each], stop=range(100))[0] for each in prompts]
    before = work.prefill_steps
    assert model.generate(prompts, stop=range(100)) == alone
    assert work.prefill_steps > before + 1


def test_the_cache_fits_the_memory_but_holds_one_context_at_least(folder, monkeypatch):
    engine, checkpoint = Engine(open_device("cpu")), open_checkpoint(folder)

    def pool(memory):
        monkeypatch.setattr(engine.device, "memory", memory)
        return Plans(checkpoint, ModelSettings(**SETTINGS), engine, builds=False).pool

    assert pool(1 << 30) == 31 > pool(2 << 20) > pool(1 << 10) == 6


def test_a_state_that_is_not_a_cache_of_pages_is_refused(folder, tmp_path):
    checkpoint, spec = open_checkpoint(folder), tmp_path / "counting.yaml"
    counter = "tensors: {count: {shape: [3], next: more}}\noperators: [more = count + 1]"
    spec.write_text(f"include: ['{checkpoint.spec}']\n{counter}")
    with pytest.raises(dynfuse.SpecError, match="tensor 'count': a language model's states are caches"):
        Plans(replace(checkpoint, spec=spec), ModelSettings(), Engine(open_device("cpu")))


def test_no_keyword_compiles_and_each_weight_is_loaded_once(folder, monkeypatch):
    loaded, write = [], ConstantStore.write
    monkeypatch.setattr(ConstantStore, "write", lambda *x: (loaded.append(x[-1].name), write(*x)))
    model = dynfuse.LanguageModel(folder, device="cpu", **SETTINGS)
    monkeypatch.delattr(Workload, "__init__")
    for count in range(1, len(PROMPTS)):
        model.generate(PROMPTS[:count], new_tokens=count, temperature=count % 3, top_p=1 / count, seed=count)
    assert sorted(loaded) == sorted(load_file(folder / "model.safetensors"))


def test_a_model_is_freed_with_its_last_reference(folder):
    model = dynfuse.LanguageModel(folder, device="cpu", **SETTINGS)
    next(model.stream("Hello", temperature=1))
    chains = weakref.ref(model._generator.scheduler._chains)
    gc.disable()
    try:
        del model
        assert chains() is None
    finally:
        gc.enable()


def test_under_cuda_a_call_records_no_graph_and_allocates_nothing(folder, cuda):
    generator = compiled(folder, {"device": "cpu", "target": "portable"}, **SETTINGS)
    requests = [(each, Sampling(3)) for each in PROMPTS]
    cuda.calls.clear()
    together = complete(generator, requests)
    assert "cuGraphLaunch" in cuda.calls
    assert not [each for each in cuda.calls if re.search("Instantiate|SetParams|MemAlloc|DtoD", each)]
    assert together[-2:] == [complete(generator, [each])[0] for each in requests[-2:]]


@pytest.mark.parametrize("method", ["bind", "launch", "settle"])
@pytest.mark.parametrize("call", [0, 1, 3])
def test_after_ctrl_c_the_model_and_its_open_streams_go_on(model, method, call, monkeypatch):
    keywords = {"new_tokens": 20, "temperature": 1}
    wanted, stream = model.generate(PROMPTS, **keywords), model.stream(PROMPTS[0], **keywords)
    start, calls, original = next(stream), itertools.count(), getattr(Executor, method)

    def interrupted(*arguments):
        if next(calls) == call:
            raise KeyboardInterrupt
        return original(*arguments)

    monkeypatch.setattr(Executor, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPTS, **keywords)
    assert model.generate(PROMPTS, **keywords) == wanted
    assert start + "".join(stream) == wanted[0].text


def test_abandoned_streams_give_back_their_rows_and_pages(model, work):
    for prompt in PROMPTS * 2:
        next(model.stream(prompt, temperature=1))
    before = work.decoding_steps
    assert len(model.generate(["Hello"], new_tokens=2)[0].tokens) == 2
    assert work.decoding_steps == before + 1


def test_calls_may_overlap(model):
    keywords = {"new_tokens": 30, "temperature": 1}
    wanted = [each.text for each in model.generate(PROMPTS, **keywords)]
    turns = itertools.zip_longest(*(model.stream(each, **keywords) for each in PROMPTS), fillvalue="")
    assert list(map("".join, zip(*turns, strict=True))) == wanted
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda x: model.generate([x], **keywords)[0].text, PROMPTS)) == wanted


def overflowing_after(token, folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    weights = load_file(copy / "model.safetensors")
    weights["model.embed_tokens.weight"][token] = np.inf
    save_file(weights, copy / "model.safetensors")
    spoilt = dynfuse.LanguageModel(copy, device="cpu", **SETTINGS)
    shutil.rmtree(copy)
    return spoilt


def test_logits_that_are_not_finite_are_an_error_of_their_own_prompt(model, folder, tmp_path):
    spoilt = overflowing_after(ord("!"), folder, tmp_path)
    with pytest.raises(dynfuse.SpecError, match=r"prompts\[1\]: the model's logits are not finite"):
        spoilt.generate(["a", *["!" * 100] * 7])
    assert spoilt.generate(PROMPTS, new_tokens=2) == model.generate(PROMPTS, new_tokens=2)


def test_a_nan_past_the_end_of_a_completion_spoils_no_call(model, folder, tmp_path, monkeypatch):
    stop = model.generate(PROMPTS[:1], new_tokens=3)[0].tokens[2]
    spoilt, keywords = overflowing_after(stop, folder, tmp_path), {"new_tokens": 20, "stop": [stop]}
    prompts = [each for each in PROMPTS if stop not in each.encode()]
    monkeypatch.setattr(Scheduler, "_next_burst", lambda *_: 8)
    assert spoilt.generate(prompts, **keywords) == model.generate(prompts, **keywords)


@pytest.mark.parametrize(
    ("prompts", "keywords", "cause"),
    [
        (["a", "b" * 149], {}, "prompts[1]: its 150 tokens leave no room for an answer in a context of 150"),
        ("Hello", {}, "must be a list of prompts; for one, pass [prompt]"),
        (None, {}, "'prompts' must be a list of prompts, not of type NoneType"),
        ([1, 2], {}, "prompts[0]: it must be a text, a list of token ids, or a list of"),
        ([{"role": "user", "content": "Hi"}], {}, "messages, not of type dict"),
        ([[]], {}, "prompts[0]: it has no tokens"),
        ([[1, 2.0]], {}, "not a list of float and int"),
        ([[1, VOCABULARY]], {}, "the token 288 is not among the model's, 0 to 287"),
        ([[-1]], {}, "the token -1 is not among"),
        ([[2**70]], {}, f"the token {2**70} is not among"),
        ([[{"role": "user"}]], {}, "needs a text under 'content'"),
        (["a\ud800"], {}, "prompts[0]: the tokenizer cannot encode the text"),
        (["a"], {"new_tokens": 0}, "'new_tokens' must be at least 1, not 0"),
        (["a"], {"new_tokens": 2.5}, "'new_tokens' must be a whole number, not of type float"),
        (["a"], {"temperature": -1}, "'temperature' must be finite and at least 0, not -1"),
        (["a"], {"temperature": np.nan}, "'temperature' must be finite"),
        (["a"], {"temperature": "0.7"}, "'temperature' must be a number, not of type str"),
        (["a"], {"top_p": 0}, "'top_p' must be above 0 and at most 1, not 0"),
        (["a"], {"top_k": 0}, "'top_k' must be at least 1, not 0"),
        (["a"], {"seed": None}, "'seed' must be a whole number"),
        (["a"], {"stop": [""]}, "'stop' must be made of texts and token ids, not ''"),
        (["a"], {"stop": b"."}, "'stop' must be made of texts and token ids, not of type bytes"),
        (["a"], {"stop": [999]}, "the stop token 999 is not among"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(model, work, prompts, keywords, cause):
    with pytest.raises(dynfuse.SpecError, match=re.escape(cause)):
        model.generate(prompts, **keywords)
    assert work == Work()


def test_a_stream_is_refused_when_it_is_made(model):
    with pytest.raises(dynfuse.SpecError, match="the prompt: its 201 tokens"):
        model.stream("a" * 200)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"path": None}, "'path' must be a path"),
        ({"batch": 0}, "'batch' must be at least 1"),
        ({"batch": True}, "'batch' must be a whole number, not True"),
        ({"context": 1}, "'context' must be at least 2"),
        ({"bits": 3}, "'bits' must be 4, 8 or 16, not 3"),
        ({"precision": "i8"}, "'precision' must be f16, bf16 or f32, not 'i8'"),
    ],
)
def test_bad_settings(folder, keywords, cause):
    with pytest.raises(dynfuse.SpecError, match=re.escape(cause)):
        dynfuse.LanguageModel(**{"path": folder} | keywords)
