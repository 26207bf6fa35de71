import json

import pytest

from dynfuse.errors import SpecError
from dynfuse.experiments.prompts import Prompt, PromptFile
from dynfuse.experiments.store.completions import as_lines, as_saved, from_saved
from dynfuse.models.completions import Completion

TEXTS = ["Où?", 'a "b"\u2028c\td', "007"]
MESSAGES = [{"role": "user", "content": "Hi"}]


def read(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return PromptFile(name, path).prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", " \n\n\t\n  ", "\n\ufeff"])
@pytest.mark.parametrize("name", ["q.txt", "Q.JSONL"])
def test_a_file_gives_the_same_prompts_however_it_was_saved(tmp_path, name, between, encoding):
    lines = TEXTS if name == "q.txt" else [json.dumps({"prompt": x}, ensure_ascii=False) for x in TEXTS]
    for end in ("", between):
        prompts = read(tmp_path, name, (between.join(lines) + end).encode(encoding))
        assert [prompt.content for prompt in prompts] == TEXTS


def test_a_line_of_json_keeps_its_spaces_and_its_other_keys(tmp_path):
    lines = [{"id": 7, "prompt": " a\nb ", "messages": None}, {"prompt": None, "messages": MESSAGES}]
    first, second = read(tmp_path, "q.jsonl", "\n\n".join(map(json.dumps, lines)))
    assert (first.content, first.fields["id"]) == (" a\nb ", 7)
    assert (second.content, second.location.line) == (MESSAGES, 3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{'prompt': 'a'}", "not JSON"),
        ('{"prompt": "a"},', "not JSON"),
        ("{", "one whole"),
        ('[{"prompt": "a"}]', "must be {"),
        ('{"Prompt": "a"}', "only 'Prompt'; did you mean 'prompt'?"),
        ('{"question": "a"}', "no 'prompt' and no 'messages'"),
        ('{"prompt": "a", "messages": []}', "both"),
        ('{"prompt": ""}', "not empty"),
        ('{"prompt": 5}', "must be a text"),
        ('{"messages": "a"}', "must be a list"),
        (
            '{"messages": [{"role": "user", "content": "a"}, {"role": "user"}]}',
            "message 2 needs a text under",
        ),
        ('{"prompt": "\\ud83d"}', "half of a character"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(13),
)
def test_a_bad_line_is_named(tmp_path, line, cause):
    with pytest.raises(SpecError) as raised:
        read(tmp_path, "q.jsonl", f'{{"prompt": "a"}}\r\n\r\n{line}\r\n')
    assert cause in raised.value.cause and raised.value.location.line == 3


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("q.txt", b"a\nb\xe9\n", "line 2 is not text in UTF-8"),
        ("q.txt", b"", "it is empty"),
        ("q.txt", b" \n\n", "only blank lines"),
        ("q.csv", b"a", "takes a .txt or a .jsonl"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, name, content, cause):
    with pytest.raises(SpecError, match=cause):
        read(tmp_path, name, content)


def test_completions_are_saved_whole_and_written_as_one_inert_line_each():
    text = "é\n\x1b[2J\x9b\u2028\u202e"
    completions = {2: Completion(text, [5, 6], [-0.5, -1.25], "stop"), 0: Completion("", [1], [0.0], "end")}
    assert from_saved(as_saved(completions)) == completions
    lines = as_lines([Prompt({"prompt": each, "id": each}) for each in "abc"], completions).splitlines()
    assert all(line.isprintable() for line in lines)
    assert list(map(json.loads, lines)) == [
        {"prompt": "a", "id": "a", **vars(completions[0])},
        {"prompt": "c", "id": "c", **vars(completions[2])},
    ]
