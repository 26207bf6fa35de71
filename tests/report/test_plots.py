import pytest

from dynfuse.report.plots import Choices, Scale


@pytest.mark.parametrize(
    "values",
    [
        [0],
        [5, 5],
        [0.1, 1],
        [-3, 7],
        [1, 1 + 1e-15],
        [1e-4, 3],
        [1e-320, 1e299],
        [-1e299, 1e299],
        [0, 5e-324],
    ],
)
def test_any_values_lie_inside_an_axis_with_a_few_distinct_ticks(values):
    scale = Scale.around(values)
    assert all(0 < scale.at(value) < 100 for value in values)
    positions, labels = zip(*scale.ticks, strict=True)
    assert 2 <= len(set(labels)) == len(labels) <= 7 and 0 <= min(positions) < max(positions) <= 100
    assert [scale.at(float(label.replace(",", ""))) for label in labels] == pytest.approx(positions, abs=0.1)


def test_many_steps_get_short_labels():
    assert [label for _, label in Scale(0, 150_010, is_whole=True).ticks] == ["0", "50k", "100k", "150k"]


@pytest.mark.parametrize("texts", [["0.001", "0.01", "0.1"], ["0", "2", "4"], ["sgd", "7", "nan"]])
def test_a_params_values_are_placed_by_ratio_by_difference_or_in_turn(texts):
    axis = Choices.of(texts)
    left, middle, right = axis.positions.values()
    assert middle - left == pytest.approx(right - middle) and [text for _, text in axis.ticks] == texts
