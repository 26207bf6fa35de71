from pathlib import Path

import numpy as np
import pytest

from tests.support.specs import read, reading, refusal


def saved(text, name="a.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


@pytest.mark.parametrize(
    "text",
    [
        "1234.5,-2\n0.25,3000",
        "\ufeffa,b\r\n1234.5,-2\r\n0.25,3000\r\n",
        "a,b\r1234.5,-2\r0.25,3000\r",
        'Sales; by month\nExported,2024\n\n"width, cm","two\nlines"\n1234.5,-2\n\n,\n0.25,3000\n,\n\n',
        "# a b\n1.2345e+03 -2.0e+00\n  2.5E-01   3E3\n",
        ',a,b,\n,"1234.5", "-2",\n, .25 ,+3000.,\n',
        '"1,234.5",(2)\n25%,"3,000"',
        '"$1,234.50",-$2.00\n$0.25,"$3,000.00"',
        "a;b\n1.234,5;2-\n0,25;3.000",
        "1\u00a0234,50 €;\u22122\n25 %;3 000",
        "1'234.5;-2\n0.25;3\u2019000",
        '"1234,5",-2\n"0,25",3000',
        "1234.5\t-2\n0.25\t3000\t\n",
        "sep=:\n1234,5:-2\n2,5E-1:3000",
    ],
)
def test_spellings_of_one_table(text):
    np.testing.assert_array_equal(read(saved(text)), np.float32([[1234.5, -2], [0.25, 3000]]), strict=True)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("1,5\n2,25", [[1, 5], [2, 25]]),
        ("sep=;\nlevel\n1,5\n2,25", [[1.5], [2.25]]),
        ("1.125,2.375", [[1.125, 2.375]]),
        ("0.125;2.375", [[0.125, 2.375]]),
        ('"12,34,567"', [[1234567]]),
        ("0,1,2\n3,4,5", [[0, 1, 2], [3, 4, 5]]),
        ("a,b,c\n0,1,2\n5,6,7", [[0, 1, 2], [5, 6, 7]]),
        ("0,1\n1,0", [[0, 1], [1, 0]]),
        ("Levels\n\nlevel\r\r\n1\r\r\n2\r\r\n", [[1], [2]]),
        ('Levels\n""\nlevel\n1\n', [[1]]),
        ("# Levels\n# level\n1", [[1]]),
        ("a,b\n# rate,1000\nc,d\n1,2", [[1, 2]]),
        ("nan,-Inf,TRUE,false", [[np.nan, -np.inf, 1, 0]]),
    ],
)
def test_other_tables(text, wanted):
    np.testing.assert_array_equal(read(saved(text)), wanted)


def test_a_tsv_file_and_names_in_another_encoding():
    assert read(saved("Höhe\n1,5\n2,25\n", "a.tsv", "cp1252")).tolist() == [[1.5], [2.25]]
    assert "CSV UTF-8" in refusal(reading(saved("1,2", encoding="utf-16"))).cause


def test_integers_keep_every_digit():
    file = saved('9007199254740993,"18,446,744,073,709,551,615",1.5E+3,7.0')
    assert read(file, "u64").tolist() == [[2**53 + 1, 2**64 - 1, 1500, 7]]
    assert "line 1, column 2" in refusal(reading(file, "i64")).cause
    assert "'9007199254740993' does not fit f32" in refusal(reading(file)).cause
    assert read(saved("16777216,-0,0.1")).tolist() == [[2**24, 0, np.float32(0.1)]]
    for number in ("2.5", "nan", "1e9999"):
        assert f"'{number}' does not fit i32" in refusal(reading(saved(number), "i32")).cause


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a;b\n7;1.234", "line 2, column 2: '1.234' is ambiguous"),
        ('7,"1,234"', "line 1, column 2: '1,234' is ambiguous"),
        ("sep=;\n1,5;2\n3;4.5", "line 2, column 1: '1,5' has a decimal comma, but line 3, column 2: '4.5'"),
        ("level\n1,5\n2,25", "line 2: '1,5' is ambiguous"),
        ("1,5\n2,05", "line 2: '2,05' is ambiguous"),
        ("10 200\n30 400", "line 1: '10 200' is ambiguous"),
        ("1,,3\n4,5,6", "line 1, column 2 is empty"),
        ("a,b,c\n1,2,\n4,5,", "line 2, column 3 is empty"),
        ("1,2,3\n4,5", "line 2: the row ends after '5'"),
        ("n/a,#DIV/0!\n1,2", "line 1, column 1: 'n/a' is not a number"),
        ("x,2\n1,2", "line 1, column 1: 'x' is not a number"),
        ("level\nabout 5\n6", "line 2, column 1: 'about 5' is not a number"),
        ("1,2\nTotal,2", "line 2, column 1: 'Total' is not a number"),
        ("1;1,23,4", "'1,23,4' is not a number"),
        (",a,b\n0,5,6\n1,7,8", "line 1: column 1 has no name"),
        ("a,b\nx1,1\nx2,2\nc,d\n3,4", "line 2 has a number beside 'x1'"),
        ("a,b\nx1,1\n\nc,d\n3,4", "line 2 has a number beside 'x1'"),
        ("x1,1\nc,d\n3,4", "line 1 has a number beside 'x1'"),
        ("x1,1,2\n\nc,d\n3,4", "line 1 has a number beside 'x1'"),
        ("level\nmissing\n6", "line 2, column 1: 'missing' is not a number"),
        ('level\n""\n1\n', "line 2 is empty"),
        ("sep=;\n1\n\n2\n", "line 3 is empty"),
        ('level\n1\n""\n', "line 3 is empty"),
        ("0,1,2\n5,6,7", "line 1 may be data, or only number the columns"),
        ("0\n0.5\n1.0", "line 1 may be data, or only number the columns"),
        ("1,3.5e38", "column 2: '3.5e38' does not fit f32"),
        ("1,-1e999", "column 2: '-1e999' does not fit f32"),
        ("a,b\n", "no row of numbers"),
        ("", "no row of numbers"),
    ],
)
def test_what_is_ambiguous_or_no_number_is_refused_with_its_place(text, cause):
    assert cause in refusal(reading(saved(text))).cause
