"""Tables of numbers in text files, as people and spreadsheets save them."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from .._runtime.files import read_text

SEPARATORS = (",", ";", "\t", "|", " ")
MAX_BYTES = 2**32
MAX_TITLE_ROWS = 100
EMPTY = {"", "-", "–", "—", "na", "n/a", "#n/a", "nan", "-nan", "null", "none"}

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Table:
    """A header and the rows below it, as text. `lines` has each row's line number in the file."""

    path: Path
    header: list[str]
    rows: list[list[str]]
    lines: list[int]

    def numbers(self, columns: list[int]) -> np.ndarray:
        """Those columns, with NaN for an empty cell. They must agree on a decimal point or a decimal comma."""
        values = np.full((len(self.rows), len(columns)), np.nan)
        marked: dict[str, tuple[int, int]] = {}
        commas_are_decimal = False
        for i, row in enumerate(self.rows):
            for j, column in enumerate(columns):
                cell = row[column].replace("−", "-")
                if cell.lower() in EMPTY:
                    continue
                if not _NUMBER.fullmatch(cell) or math.isinf(value := float(cell.replace(",", "."))):
                    raise ValueError(
                        f"{self.path}, {self._cell(i, column)}, which is not a plain number such as 1234.5"
                    )
                values[i, j] = value
                if "." in cell:
                    marked.setdefault(".", (i, column))
                elif "," in cell:
                    marked.setdefault(",", (i, column))
                    commas_are_decimal = commas_are_decimal or not _MAYBE_THOUSANDS.fullmatch(cell)

        if len(marked) == 2:
            raise ValueError(
                f"{self.path} mixes decimal marks: {self._cell(*marked['.'])}, but {self._cell(*marked[','])}. "
                "Use one of them, and no separator for thousands."
            )
        if "," in marked and not commas_are_decimal:
            raise ValueError(
                f"{self.path}, {self._cell(*marked[','])}, whose comma may mark decimals or thousands. "
                "Save the file with decimal points."
            )
        return values

    def require(self, missing: Iterable[str]) -> None:
        """Refuse the table if any column is named here."""
        if names := ", ".join(missing):
            raise ValueError(
                f"{self.path} has no column for {names}. "
                f"The row that is most like a header reads {', '.join(self.header)[:200]!r}."
            )

    def _cell(self, row: int, column: int) -> str:
        return f"line {self.lines[row]}: {self.header[column]} is {self.rows[row][column][:40]!r}"


def read_table(path: Path, is_known: Callable[[str], bool]) -> Table:
    """The table in a file. Its header is the early row, under any separator, with the most names that are known."""
    try:
        return _parse(path, _text(path), is_known)
    except csv.Error as error:
        raise ValueError(f"{path} is not a table, or has a quote that is never closed: {error}") from None


def to_csv(header: Sequence[str], rows: Mapping[str, ArrayLike]) -> str:
    """CSV text with the rows of numbers that each name has. The name is the first cell of each, and NaN is empty.

    A name or heading that a spreadsheet would run as a formula gets an apostrophe in front.
    """

    def inert(text: str) -> str:
        return f"'{text}" if text.startswith(tuple("=+-@\t\r")) and not _NUMBER.fullmatch(text) else text

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(inert, header))
    for name, values in rows.items():
        numbers = np.atleast_2d(np.asarray(values, float))
        if numbers.shape[1:] != (len(header) - 1,):
            raise ValueError(
                f"the rows of {name!r} have shape {numbers.shape}, not (rows, {len(header) - 1})"
            )
        writer.writerows(
            [inert(name), *("" if math.isnan(x) else x for x in row)] for row in numbers.tolist()
        )
    return text.getvalue()


def _parse(path: Path, text: str, is_known: Callable[[str], bool]) -> Table:
    candidates = [
        (sum(map(is_known, cells)), -line, separator, cells)
        for separator in SEPARATORS
        for line, cells in islice(_rows(text, separator), MAX_TITLE_ROWS + 1)
    ]
    if not candidates:
        raise ValueError(f"{path} is empty")
    _, line, separator, header = max(candidates, key=lambda candidate: candidate[:2])

    rows, lines = [], []
    width = len(_trimmed(header))
    for number, cells in _rows(text, separator):
        if number <= -line or cells == header:
            continue
        # A track may be named "#1", so a comment is recognised by having no numbers.
        if cells[0].startswith("#") and (len(cells) < width or not any(map(_NUMBER.fullmatch, cells))):
            continue
        if len(cells) < width or len(_trimmed(cells)) > len(header):
            hint = (
                " With decimal commas, separate the cells by semicolons."
                if separator == "," and len(cells) > width
                else ""
            )
            raise ValueError(
                f"{path}, line {number}: {separator.join(cells)[:40]!r} has {len(cells)} cells, "
                f"but the header on line {-line} has {width}.{hint}"
            )
        rows.append(cells)
        lines.append(number)
    return Table(path, header[:width], rows, lines)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            if file.read(4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
                raise ValueError(f"{path} is a workbook or an archive, not text: save its table as CSV")
        return read_text(path, MAX_BYTES)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None


def _rows(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with its line number."""
    lines: Iterator[str] = io.StringIO(text)
    if separator == " ":
        lines = (" ".join(line.split()).replace("# ", "#") for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield reader.line_num, cells


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(i for i, cell in enumerate(cells) if cell) + 1]
