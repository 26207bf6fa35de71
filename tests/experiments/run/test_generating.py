"""A language model on the command line. Most runs have the same settings, so that they share builds."""

import csv
import json
import os
import shutil
import signal
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file, save_file

import dynfuse
from dynfuse.experiments.jobs import Overrides, RunOptions, jobs_of
from dynfuse.experiments.records import schema_text
from dynfuse.experiments.run import checkpointing, cluster, generating
from dynfuse.experiments.run.uploads import Uploader
from dynfuse.experiments.store.checkpoints import CHECKPOINT, PARTIAL_COMPLETIONS, run_so_far
from dynfuse.models.export import spec_text
from dynfuse.models.families import FAMILIES, SPECS
from dynfuse.report.progress import Bars
from dynfuse.report.text import printable_prose
from dynfuse.spec import read_document
from dynfuse.spec.resolve.includes import join
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.commands import DOUBLE, report_in, write

DEVICE = os.environ.get("DYNFUSE_TEST_CPU", "cpu")
TEXTS = ["One", "Two <b>and</b> $5 \x1b[2J", "Three " * 9 + "four", "Five", "Six"]
EMBEDDINGS = "model.embed_tokens.weight"
MANY = "--set prompts=q.txt --set batch=2 --set new_tokens=6"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """It has no token that ends a completion."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    save_checkpoint(folder, num_hidden_layers=1, eos_token_id=None, shard_size="100KB")
    edit_json(folder / "tokenizer_config.json", eos_token=...)
    return folder


@pytest.fixture(scope="module")
def model(saved):
    return dynfuse.LanguageModel(saved, batch=2, device=DEVICE)


@pytest.fixture(autouse=True)
def project(cli, saved):
    shutil.copytree(saved, "tiny")
    write("q.txt", *TEXTS)


def turn(text):
    return [{"role": "user", "content": text}]


def completions_in(folder, name="completions.jsonl"):
    return list(map(json.loads, Path(folder, name).read_text().splitlines()))


def answers(model, prompts=TEXTS, **keywords):
    completions = model.generate(list(map(turn, prompts)), new_tokens=6, **keywords)
    return [{"prompt": text, **vars(each)} for text, each in zip(prompts, completions, strict=True)]


def stop_after(monkeypatch, count, stop):
    def step(bars, label, done, total):
        if (label, done) == ("Prompts", count):
            stop()

    monkeypatch.setattr(Bars, "step", step)


def test_a_prompt_is_answered_as_text_and_its_lock_repeats_it(cli, model):
    prompt = "[INST] 5 $dollars: #1"
    flags = "--set batch=2 --set new_tokens=99 --set temperature=3 --set chat=no --out a --set"
    done = cli(f"run tiny {flags}", f"prompt={prompt}")
    (wanted,) = model.generate([prompt], new_tokens=99, temperature=3)
    assert not wanted.text.isprintable()
    assert done.out.startswith(f"{printable_prose(wanted.text)}\n\ntiny\n")
    assert completions_in("a") == [{"prompt": prompt, **vars(wanted)}]
    assert Path("a/completion.txt").read_bytes().decode() == wanted.text
    assert cli("run a/spec.lock.yaml --out b --json").json["warnings"] == []
    assert completions_in("b") == completions_in("a")


def test_a_file_of_prompts_is_answered_in_order_and_reported(cli, model):
    lines = [{"id": 1, "prompt": TEXTS[2], "temperature": 1}, {"messages": turn("a") + turn("b")}]
    write("q.jsonl", *map(json.dumps, lines))
    report = cli(
        "run tiny --set prompts=q.jsonl --set batch=2 --set new_tokens=6 --repeat 2 --out o --json"
    ).json
    wanted = model.generate([turn(TEXTS[2]), lines[1]["messages"]], new_tokens=6)
    assert completions_in("o") == [line | vars(each) for line, each in zip(lines, wanted, strict=True)]
    assert np.load("o/outputs.npz")["tokens"].tolist() == wanted[0].tokens + wanted[1].tokens
    jsonschema.validate(report, json.loads(schema_text()))
    generation, timing = report["generation"], report["timing"]
    assert generation["tokens_per_second"] * timing["median_us"] / 1e6 == pytest.approx(
        generation["new_tokens"]
    )
    assert len(timing["samples_us"]) == 2 and 0 < generation["first_token_us"] < timing["median_us"]
    assert [each["prompt"] for each in generation["shown"]] == [TEXTS[2], "user: a\nuser: b"]
    assert "'temperature' is copied" in report["warnings"][0]
    kernels = [*report["kernels"], *report["other_plans"]["prefill"]]
    assert all(Path("o", kernel["source_file"]).exists() for kernel in kernels)


def test_a_sweep_compiles_each_model_once_and_its_points_compare(cli, model, monkeypatch):
    built, plans = [], generating.Plans
    monkeypatch.setattr(generating, "Plans", lambda *each: built.append(each[1].context) or plans(*each))
    command = f"run tiny {MANY} --sweep temperature=0,2 --sweep context=512,500 --out s"
    assert "tokens/s" in cli(command).out and built == [512, 500]
    assert completions_in("s/tiny/temperature=2,context=500") == answers(model, temperature=2)
    with Path("s/summary.csv").open() as file:
        assert [row["prompts"] for row in csv.DictReader(file)] == ["5"] * 4
    assert "4 runs had finished already" in cli(f"{command} --resume").out
    first = "compare s/tiny/temperature=0,context=512"
    assert cli(f"{first} s/tiny/temperature=0,context=500 --rtol 0 --atol 0").status == 0
    different = cli(f"{first} s/tiny/temperature=2,context=512")
    assert different.status == 1 and "completions: 5 of 5 differ; the first is number 1" in different.out


def test_a_lock_moves_with_its_project_and_knows_the_model_and_the_prompts(cli, model):
    cli(f"run tiny {MANY} --out o")
    Path("moved").mkdir()
    for name in ("tiny", "q.txt", "o"):
        shutil.move(name, "moved")
    assert cli("run moved/o/spec.lock.yaml --out p --json").json["warnings"] == []
    assert completions_in("p") == answers(model)
    write("moved/q.txt", "Other")
    shard = max(Path("moved/tiny").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-4] + bytes(4))
    of_model, of_prompts = cli("run moved/o/spec.lock.yaml --json").json["warnings"]
    assert "'language_model' differs" in of_model and "'prompts' differs" in of_prompts


def test_a_lock_holds_the_day_that_a_template_reads(cli, model):
    write("tiny/chat_template.jinja", "{{ bos_token }}{{ strftime_now('%d %b %Y %H') }}")
    cli(f"run tiny {MANY} --set date=2024-07-26 --out o")
    cli("run o/spec.lock.yaml --out p")
    (wanted,) = model.generate(["26 Jul 2024 00"], new_tokens=6)
    assert completions_in("p")[0]["log_probabilities"] == wanted.log_probabilities
    cli(f"run tiny {MANY} --out today")
    assert "date" in yaml.safe_load(Path("today/spec.lock.yaml").read_text())["params"]
    assert "'date' must be a day" in cli(f"run tiny {MANY} --set date=soon").err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_what_is_finished_and_resume_answers_the_rest(cli, model, monkeypatch, number):
    command, wanted = f"run tiny {MANY} --set temperature=1 --out o", answers(model, temperature=1)
    with monkeypatch.context() as patched:
        stop_after(patched, 3, lambda: signal.raise_signal(number))
        # A shell starts a job in the background with Ctrl-C ignored.
        former = signal.signal(
            number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        )
        stopped = cli(command)
        signal.signal(number, former)
    assert stopped.status == 130 and f"3 completions in o/{PARTIAL_COMPLETIONS}" in stopped.err
    kept = completions_in("o", PARTIAL_COMPLETIONS)
    assert len(kept) == 3 and kept == [each for each in wanted if each in kept]
    asked, completions = [], generating.TextGenerator.completions
    monkeypatch.setattr(
        generating.TextGenerator,
        "completions",
        lambda *each: asked.append(len(each[1])) or completions(*each),
    )
    assert "had 3 completions already" in cli(f"{command} --resume").out and asked[-1] == 2
    assert completions_in("o") == wanted
    assert not list(Path("o").glob("dynfuse-*"))


def test_a_prompt_that_overflows_is_named_and_the_finished_completions_are_kept(cli, model):
    shard = next(x for x in Path("tiny").glob("*.safetensors") if EMBEDDINGS in load_file(x))
    weights = load_file(shard)
    weights[EMBEDDINGS][ord("~")] = np.inf
    save_file(weights, shard)
    # The first step reads 16 pages, and the last prompt is read only when a row would be idle.
    write("q.txt", *["One"] * 16, "~")
    failed = cli(f"run tiny {MANY} --out o")
    assert (
        failed.status == 2 and "q.txt:17: error: the prompt: the model's logits are not finite" in failed.err
    )
    assert completions_in("o", PARTIAL_COMPLETIONS) == answers(model, ["One"] * 16)


def test_a_kill_leaves_a_checkpoint_that_fits_no_other_run(cli, model, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(checkpointing, "_WORK_PER_SAVE", 0)
        stop_after(patched, 3, lambda: shutil.copytree("whole", "o"))
        cli(f"run tiny {MANY} --out whole")
    assert run_so_far(Path("o", CHECKPOINT)).steps == 2
    shutil.copytree("tiny", "other")
    edit_json(Path("other/config.json"), rms_norm_eps=0.1)
    write("other.txt", *reversed(TEXTS))
    cli("import tiny")
    for command, cause in [
        (f"tiny {MANY} --set top_k=5", "'top_k' was null, and is 5"),
        (f"tiny {MANY} --set chat=false", "'chat' was true, and is false"),
        (f"other {MANY}", "that of 'language_model' has changed"),
        (f"tiny {MANY.replace('q.txt', 'other.txt')}", "that of 'prompts' has changed"),
        (f"tiny.yaml {MANY}", "another spec"),
    ]:
        refused = cli(f"run {command} --out o --resume")
        assert refused.status == 2 and cause in refused.err
    Path("tiny").rename("renamed")
    assert cli(f"run renamed {MANY} --out o --resume --json").json["generation"]["resumed_after"] == 2
    assert completions_in("o") == answers(model)


def test_an_imported_spec_answers_alike_and_its_lock_holds_an_edit(cli, model):
    assert cli("import tiny -o specs/model.yaml").status == 0
    spec = Path("specs/model.yaml")
    assert cli(f"run {spec} {MANY} --out same").status == 0
    assert completions_in("same") == answers(model)

    np.save("specs/bias.npy", np.float32(np.arange(288) == ord("z")) * 100)
    text = spec.read_text().replace("- logits = ", "- logits = bias + ")
    spec.write_text(
        text.replace("\ntensors:\n", "\ntensors:\n  bias: {constant: true, data: {file: bias.npy}}\n")
    )
    assert cli(f"run {spec} {MANY} --out edited").status == 0
    assert {each["text"] for each in completions_in("edited")} == {"zzzzzz"}
    assert dynfuse.LanguageModel(spec, batch=2, device=DEVICE).generate(["a"], 3)[0].text == "zzz"
    spec.unlink()
    assert cli("run edited/spec.lock.yaml --out again --json").json["warnings"] == []
    assert completions_in("again") == completions_in("edited")


@pytest.mark.parametrize("path", sorted({SPECS / f"{x.spec_name}.yaml" for x in FAMILIES.values()}), ids=str)
def test_a_family_is_written_out_whole(path):
    checkpoint = SimpleNamespace(spec=path, params={"prefix": "a$b: ", "head": [1, None]})
    written, parts = yaml.safe_load(spec_text(checkpoint, "a: b", {})), join(read_document(path), {}, None)
    for section in ("tensors", "blocks"):
        assert list(written[section]) == list(getattr(parts, section))
    assert written["operators"] == [node.plain() for node in parts.operators]
    assert (written["language_model"], written["params"]["prefix"]) == ("a: b", "a$$b: ")
    again = join(read_document(write("again.yaml", spec_text(checkpoint, "a", {}))), {}, None)
    assert [node.plain() for node in again.blocks.values()] == [
        node.plain() for node in parts.blocks.values()
    ]


def test_a_worker_needs_none_of_the_files(cli, model, monkeypatch):
    def put(parcel):
        (future := Future()).set_result(parcel)
        return SimpleNamespace(future=lambda: future)

    context = SimpleNamespace(get_accelerator_ids=lambda: {"GPU": []}, get_node_id=lambda: "node")
    monkeypatch.setattr(pytest.importorskip("ray"), "get_runtime_context", lambda: context)
    cli("import tiny")
    (job,) = jobs_of(Path("tiny.yaml"), Overrides({"prompts": "q.txt", "batch": "2", "new_tokens": "6"}))
    source, uploads = Uploader(SimpleNamespace(put=put)).upload(job.generation())
    hashes = {name: file.sha256 for name, file in job.generation().inputs.items()}
    shutil.rmtree("tiny")
    for name in ("q.txt", "tiny.yaml"):
        Path(name).unlink()
    run = cluster._run_remotely(source, RunOptions(DEVICE, repeat=0), uploads)
    assert list(map(json.loads, run.completions.splitlines())) == answers(model)
    assert run.lock.inputs == hashes


def test_explain_needs_no_prompt_and_no_device(cli, monkeypatch):
    monkeypatch.setenv("DYNFUSE_DEVICE", "none such")
    plan = cli("explain tiny --target cpu --set batch=2 --source --json").json
    assert list(plan["other_plans"]) == ["prefill", "filters", "sampling"]
    assert "kernel" in plan["sources"][plan["other_plans"]["prefill"][-1]["source_file"]]


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ({"prompt": "a"}, "batch", 1),
        ({"prompts": "q.txt"}, "batch", 32),
        ({"prompt": "007"}, "prompt", "007"),
        ({"prompt": '["a", "b"]'}, "prompt", '["a", "b"]'),
        ({"prompt": '"a\\nb"'}, "prompt", "a\nb"),
        ({"prompt": "a", "stop": "5"}, "stop", ["5"]),
        ({"prompt": "a", "stop": "[END]"}, "stop", ["[END]"]),
        ({"prompt": "a", "stop": '["\\n", "Q: ", 13]'}, "stop", ["\n", "Q: ", 13]),
    ],
)
def test_params_are_read(flags, name, value):
    assert jobs_of(Path("tiny"), Overrides(flags))[0].generation().params[name] == value


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("tiny", "needs --set prompt="),
        ("tiny --set promt=a", "unknown param 'promt'; did you mean 'prompt'?"),
        ("tiny --set prompt=a --sweep temprature=1,2", "did you mean 'temperature'?"),
        ("tiny --set prompt=a --set prompts=q.txt", "not both"),
        ("tiny --set prompt=", "not empty"),
        ("tiny --set prompts=p.txt", "no such file"),
        ("tiny --set prompt=a --set top_p=2", "the param 'top_p' must be above 0 and at most 1"),
        ("tiny --set prompt=a --set chat=maybe", "true or false"),
        ("tiny --set prompt=a --check", "--check does not apply"),
        (
            "tiny --set prompts=q.txt --set context=64",
            "q.txt:3: error: the prompt: its 76 tokens leave no room",
        ),
        ("owner/model --set prompt=a", "hf://OWNER/REPO"),
        ("typo.yaml", "typo.yaml:2:21: error: unknown param 'sede'"),
        ("steps.yaml", "'steps' does not go with 'language_model'"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_compiled(cli, monkeypatch, command, cause):
    monkeypatch.delattr(generating, "Plans")
    write("typo.yaml", "language_model: tiny", "params: {prompt: a, sede: 1}")
    write("steps.yaml", "language_model: tiny", "params: {prompt: a}", "steps: 3")
    done = cli(f"run {command}")
    assert done.status == 2 and cause in done.err


def test_a_folder_of_specs_may_have_a_config_of_another_kind(cli):
    write("specs/s.yaml", DOUBLE)
    write("specs/config.json", '{"editor": "vi"}')
    assert cli("run specs --out o").status == 0 and report_in("o")["generation"] is None
