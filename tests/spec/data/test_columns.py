from pathlib import Path

import numpy as np
import pytest

from dynfuse.spec import Definition
from dynfuse.spec.data import tables
from tests.support.specs import document, load, read, reading, refusal, with_operators


def saved(text, name="a.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


@pytest.mark.parametrize(
    "text",
    [
        "name,age,größe\nAda,36,1.5\nBo,7,0.25\n",
        "name,age,gro\u0308ße\nAda,36,1.5\nBo,7,0.25\n",
        '\ufeff"name", "age", "größe"\r\n"Lovelace, ""Ada""",36,1.5\r\n\r\n"two\r\nlines",7,0.25\r\n,,\r\n',
        "name;age;größe\nLovelace, Ada;36;1,5\nBo, Jr.;7;0,25\n",
        "name\tage\tgröße\n\t36\t1.5\na;b\t7\t0.25\n",
        "name,age,größe\nage,36,1.5\na; b | c,7,0.25\n",
        "People by age\nage\n\n,age,größe,name,\n,36,1.5,Ada,\n,7,0.25,Bo,\n",
        "sep=:\nname:age:größe\nAda:36:1.5\nBo:7:0.25",
        "# age,größe,name\n36,1.5,Ada\n7,0.25,Bo\n",
        "# age größe name\n36 1.5 Ada\n7 0.25 Bo\n",
    ],
)
def test_spellings_of_one_table(text):
    file = saved(text)
    np.testing.assert_array_equal(read(file, "i64", columns="age"), np.int64([36, 7]), strict=True)
    assert read(file, columns=["age"]).tolist() == [[36], [7]]
    assert read(file, columns=["größe", "age"]).tolist() == [[1.5, 36], [0.25, 7]]
    assert read(file, columns={"except": ["name"]}).tolist() == [[36, 1.5], [7, 0.25]]
    assert read(file, columns={"except": "name"}).shape == (2, 2)


def test_names_may_be_numbers_and_an_index_needs_none():
    file = saved(",2023,2024\n0,5,6\n1,7,8\n")
    assert read(file, columns=2024).tolist() == [6, 8]
    assert read(file, columns=[2024, 2023]).tolist() == [[6, 5], [8, 7]]


def test_a_table_of_one_column_and_an_empty_exception():
    assert read(saved("level\n1\n2\n"), columns="level").tolist() == [1, 2]
    assert read(saved("a,b\n1,2\n"), columns={"except": []}).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("text", "columns", "cause"),
    [
        ("name,label\nAda,1", "lable", "unknown column 'lable'; did you mean 'label'?"),
        ("Title\nname;label\nAda;1", {"except": ["x"]}, "unknown column 'x'; the choices are name, label"),
        ("1,2\n3,4", "a", "no line of names above its numbers, so it has no column 'a'"),
        ("name,a\nAda,1", {"except": ["a"]}, "line 2, column 'name': 'Ada' is not a number"),
        ("name,a\nAda,1\nBo,", "a", "line 3, column 'a': '' is not a number"),
        ("name,a,b\nLovelace, Ada,1,2", "b", "line 2 has 4 cells, but the names in line 1 are for 3"),
        ("a,b,c\n1,2,3\n4,5", "a", "line 3 has 2 cells"),
        ("a\n1,5\n2,5", "a", "line 2 has 2 cells"),
        ("a\n1\n\n2", "a", "line 3 is empty"),
        ('a,text\n1,"open\n2,shut\n3,"x"\n', "a", "line 2 has a quote that does not end"),
        ("name,a\nAda,1\nBo,2\nTotal,3", "a", "line 4 says 'Total'"),
        ("a,a,b\n1,2,3", "a", "2 columns are named 'a'"),
        (",a,b\n0,1,2", {"except": ["a"]}, "column 1 has no name"),
        ("a,b\n1,2", {"except": ["a", "b"]}, "leaves none of its columns"),
        ("1,2\na,b\n3,4", "a", "line 1 has a number"),
        ("a,b\n", "a", "no rows below the names"),
        ("", "a", "it is empty"),
    ],
)
def test_what_cannot_be_selected_is_refused_with_its_place(text, columns, cause):
    refused = refusal(reading(saved(text), columns=columns)).cause
    assert cause in refused
    assert "tensor 'x': cannot read 'a.csv'" in refused


def test_columns_are_for_tables_in_utf_8():
    np.save("a.npy", [1.0])
    assert "'columns' is for .csv and .tsv files" in refusal(reading("a.npy", columns="a")).cause
    assert "CSV UTF-8" in refusal(reading(saved("Höhe,b\n1,2", encoding="cp1252"), columns="Höhe")).cause


def test_a_file_that_replaces_a_table_keeps_its_columns():
    np.save("b.npy", np.float32([8, 9]))
    spec = {**reading("gone.csv", shape=["$n"], columns="age"), "params": {"n": None}}
    definition = Definition(document(spec))
    for file, wanted in ((saved("age,name\n3,Ada\n4,Bo\n5,Cy"), [3, 4, 5]), ("b.npy", [8, 9])):
        assert definition.resolve({"x": definition.file_source("x", file)}).load("x").tolist() == wanted


def test_a_table_is_split_once_for_all_its_tensors(monkeypatch):
    calls, split = [], tables.split
    monkeypatch.setattr(tables, "split", lambda *arguments: calls.append(1) or split(*arguments))
    file = saved("a,b\n1,2\n3,4")
    tensors = {name: {"data": {"file": file, "columns": name}} for name in "ab"}
    spec = load(with_operators("y = a + b", tensors=tensors))
    assert [spec.load(name).tolist() for name in "ab"] == [[1, 3], [2, 4]]
    assert len(calls) == 1
