import pytest

from dynfuse.experiments.store.path_names import UniqueNames, path_part


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("café v1.2,n=3", "café v1.2,n=3"),
        ("../up", "%2E.%2Fup"),
        ("..", "%2E%2E"),
        ("C:\\x\n", "C%3A%5Cx%0A"),
        ("50%2F", "50%252F"),
        ("nul.txt", "_nul.txt"),
    ],
)
def test_a_name_becomes_one_part_of_a_path(name, part):
    assert path_part(name) == part


def test_long_names_stay_apart():
    first, second = (path_part("é" * 300 + end) for end in "ab")
    assert first != second
    assert len(first.encode()) <= 120


def test_names_differ_in_more_than_case():
    names = UniqueNames("summary.csv")
    assert [names.take(name) for name in ("a", "A", "Summary.csv")] == ["a", "A-2", "Summary.csv-2"]
