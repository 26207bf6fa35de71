"""Numbers as spreadsheets write them."""

import re
from dataclasses import dataclass
from functools import cached_property

#: What Python reads as it stands, if the decimal mark is a point.
_PLAIN = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,4})?")
_WORDS = {"true": "1", "false": "0", "nan": "nan"} | {
    sign + word: f"{sign}inf" for sign in ("", "+", "-") for word in ("inf", "infinity", "∞")
}
_LOOKALIKES = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{RIGHT SINGLE QUOTATION MARK}": "'"}
    | dict.fromkeys("\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}", " ")
)
_CURRENCY = re.compile(r" *[$€£¥₹] *")
_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")


@dataclass(frozen=True)
class Notation:
    decimal_mark: str
    thousands_mark: str

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        # In India, groups before the last have two digits.
        return re.compile(
            rf"""(?P<sign>[-+]?)(?=[{self.decimal_mark}]?[0-9])
                (?P<whole>[0-9]*|[1-9][0-9]{{0,2}}(?P<mark>[{self.thousands_mark}\ '])
                    (?:(?:[0-9]{{3}}(?P=mark))*|(?:[0-9]{{2}}(?P=mark))*)[0-9]{{3}})
                (?P<fraction>[{self.decimal_mark}][0-9]*)?
                (?:(?P<exponent>[eE][-+]?[0-9]{{1,4}})|(?P<percent>\ ?%))?""",
            re.VERBOSE,
        )

    def read(self, cell: str) -> str | None:
        """The number as Python writes it, which loses no digit. None if it is no number in this notation."""
        if _PLAIN.fullmatch(cell) and self.thousands_mark not in cell:
            return cell
        text = _CURRENCY.sub("", cell.translate(_LOOKALIKES), count=1)
        if text.lower() in _WORDS:
            return _WORDS[text.lower()]
        if negative := _NEGATIVE.fullmatch(text):
            text = f"-{negative[1] or negative[2]}"
        if not (number := self._pattern.fullmatch(text)):
            return None
        whole = number["whole"].replace(number["mark"] or " ", "")
        fraction = (number["fraction"] or "").replace(",", ".")
        return number["sign"] + whole + fraction + ("e-2" if number["percent"] else number["exponent"] or "")


DECIMAL_POINT = Notation(".", ",")
DECIMAL_COMMA = Notation(",", ".")


def is_number(cell: str) -> bool:
    return bool(DECIMAL_POINT.read(cell) or DECIMAL_COMMA.read(cell))
