"""Lines of CSV in which users' text stays text, in any spreadsheet."""

import re
from collections.abc import Iterable

from trustlora.errors import printable

# Some spreadsheets also take the full-width and small forms of a formula's first sign.
_EQUALS = r"=\uff1d\ufe66"
_SIGNS = _EQUALS + r"+\uff0b\ufe62\-\uff0d\ufe63\u2212@\uff20\ufe6b"
_FORMULA = rf'(?=[\s"]*[{_SIGNS}])'
# A spreadsheet that splits on another separator ignores quotes that open in the middle of its own
# field, so a cell can start inside ours. Tabs and other line ends are escaped before this.
_FORMULA_START = re.compile(rf"(?:^|(?<=[;|\n])){_FORMULA}")
_FORMULA_AFTER_COMMA = re.compile(rf"(?<=,){_FORMULA}")
# Ordinary names have signs after spaces, as in "cat - copy.png", so there it takes an equals sign
# before a word, a function's call or a link to a program.
_FORMULA_AFTER_SPACE = re.compile(rf'(?<=[ :])(?="*(?:[{_EQUALS}]\S|[{_SIGNS}]\S*[(|!]))')
_NEEDS_QUOTES = re.compile(r'[,;|"\n]')


def csv_line(values: Iterable[object]) -> str:
    return ",".join(map(_cell, values))


def _cell(value: object) -> str:
    """A value as a CSV cell. The `csv` module would quote for one separator only."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = _escape_formulas(printable(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _escape_formulas(text: str) -> str:
    """Puts an apostrophe wherever a spreadsheet could start a cell and run it as a formula."""
    text = _FORMULA_START.sub("'", text)
    if "\n" in text:  # Some importers end the row there, and the quotes with it.
        text = _FORMULA_AFTER_COMMA.sub("'", text)
    return _FORMULA_AFTER_SPACE.sub("'", text)
