"""A catalog: a CSV file with one cut-out and its settings in each row, as spreadsheets save it."""

import csv
import difflib
import io
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .lighting import LIGHTING_CONTROLS

CATALOG_SUFFIXES = (".csv", ".tsv", ".txt")
DEFAULT_FIT = 0.7
"""The share of the frame that a cut-out without a position or a scale is fitted to."""

_ANCHORS = ("corner", "foot", "center")
_DELIMITERS = ",;\t|"
_NUMBER_COLUMNS = ("x", "y", "scale", "rotation", "fit", "effects", "harmonize", "seed", *LIGHTING_CONTROLS)
_COLUMNS = ("cutout", "output", "anchor", "flip", *_NUMBER_COLUMNS)
_LARGE_NUMBER_COLUMNS = ("x", "y", "seed")
"""Their values can exceed 1000, so a separator in them can group thousands."""
_SHARE_COLUMNS = ("scale", "fit", "harmonize", "shadow_length", "shadow_softness", "shadow_opacity", "reflection")
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "1", "x"), True),
    **dict.fromkeys(("false", "no", "n", "0"), False),
}
_MISSPELLING_SIMILARITY = 0.8


@dataclass(frozen=True, kw_only=True)
class CatalogRow:
    """A data row. `number` counts from 1, as a spreadsheet does. A row with an `error` has no other values."""

    number: int
    cutout_name: str | None = None
    output_name: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Catalog:
    rows: tuple[CatalogRow, ...]
    notices: tuple[str, ...]


def complete_placement(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `insert_object` keywords without the None values. A cut-out with no position is centered and fitted."""
    result = {name: value for name, value in options.items() if value is not None}
    if "x" not in result and "y" not in result and result.setdefault("anchor", "center") == "center":
        if "scale" not in result:
            result.setdefault("fit", DEFAULT_FIT)
    elif result.get("anchor") != "center" and not ("x" in result and "y" in result):
        raise ValueError(f"anchor {result.get('anchor', 'corner')!r} needs both x and y. Omit all three to center.")
    return result


def read_catalog(path: Path) -> Catalog:
    """Read a catalog file, as `parse_catalog` does."""
    from charset_normalizer import from_path

    text = str(from_path(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best() or "")
    return parse_catalog(text, str(path))


def parse_catalog(text: str, name: str = "The catalog") -> Catalog:
    """Parse every data row. Raises ValueError, which mentions `name`, only for a bad header or if there is no row."""
    lines = io.StringIO(text, newline="").readlines()
    delimiter, header_number, header = _find_header(name, lines)
    columns = _resolve_columns(name, header)
    rows = []
    for number, cells in _split_records(lines, delimiter):
        if number <= header_number or cells == header or (cells is not None and not any(cells)):
            continue
        try:
            rows.append(_parse_row(number, cells, columns, delimiter))
        except ValueError as error:
            rows.append(CatalogRow(number=number, error=str(error)))
    if not rows:
        raise ValueError(f"{name} has no rows below its header.")
    ignored = [repr(heading) for heading, column in zip(header, columns, strict=True) if heading and not column]
    notices = (f"{name}: these columns are ignored: {', '.join(ignored)}.",) if ignored else ()
    return Catalog(rows=tuple(rows), notices=notices)


def _split_records(lines: list[str], delimiter: str) -> Iterator[tuple[int, list[str] | None]]:
    """Yield each record's number and cells. An unbalanced quote gives None, and costs only its own line."""
    start = 0
    number = 0
    while start < len(lines):
        number += 1
        remaining = (lines[index] for index in range(start, len(lines)))
        reader = csv.reader(remaining, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            start += 1
            yield number, None
        else:
            start += reader.line_num
            yield number, [cell.strip().strip("\ufeff\u200b\x1a") for cell in cells]


def _match_column(heading: str) -> str | None:
    """Map "Shadow angle (°)" or "--shadow-angle" to "shadow_angle"."""
    key = re.sub(r"\(.*\)|[\W_]", "", heading).casefold()
    return next((column for column in _COLUMNS if column.replace("_", "") == key), None)


def _find_header(name: str, lines: list[str]) -> tuple[str, int, list[str]]:
    """Return the delimiter, number and cells of the row that has `cutout` and the most other known columns."""
    candidates = [
        (delimiter, number, cells)
        for delimiter in _DELIMITERS
        for number, cells in _split_records(lines, delimiter)
        if cells and "cutout" in map(_match_column, cells)
    ]
    if not candidates:
        raise ValueError(f"{name} has no header row with a 'cutout' column. The columns are: {', '.join(_COLUMNS)}.")
    return max(candidates, key=lambda candidate: (sum(map(bool, map(_match_column, candidate[2]))), len(candidate[2])))


def _resolve_columns(name: str, header: list[str]) -> list[str | None]:
    """Return each heading's column, or None for one that is ignored, such as a price or a note."""
    columns = [_match_column(heading) for heading in header]
    for heading, column in zip(header, columns, strict=True):
        if column and columns.count(column) > 1:
            raise ValueError(f"{name} has the column {column!r} twice.")
        if heading and not column:
            unused = [known for known in _COLUMNS if known not in columns]
            if similar := difflib.get_close_matches(heading.casefold(), unused, n=1, cutoff=_MISSPELLING_SIMILARITY):
                raise ValueError(
                    f"{name} has the unknown column {heading!r}. Rename it to {similar[0]!r} or remove it."
                )
    return columns


def _parse_row(number: int, cells: list[str] | None, columns: list[str | None], delimiter: str) -> CatalogRow:
    if cells is None:
        raise ValueError("A quotation mark is not closed.")
    if any(cells[len(columns) :]):
        raise ValueError(
            f"It has {len(cells)} cells, and the header has {len(columns)}. Quote a value with {delimiter!r}."
        )
    values = {column: cell for column, cell in zip(columns, cells, strict=False) if column and cell}
    if "cutout" not in values:
        raise ValueError("cutout is empty.")
    cutout_name = values.pop("cutout").replace("\\", "/")
    output_name = values.pop("output", None)
    if output_name is not None and re.search(r"^\.|[/\\:\0]", output_name):
        raise ValueError(f"output must be a file name without a directory, got {output_name!r}.")
    settings = {column: _parse_setting(column, text, delimiter) for column, text in values.items()}
    return CatalogRow(number=number, cutout_name=cutout_name, output_name=output_name, settings=settings)


def _parse_setting(column: str, text: str, delimiter: str) -> Any:
    keyword = text.casefold()
    if column == "anchor":
        keyword = keyword.replace("centre", "center")
        if keyword not in _ANCHORS:
            raise ValueError(f"anchor must be one of {', '.join(_ANCHORS)}, got {text!r}.")
        return keyword
    if column == "flip":
        if keyword not in _BOOLEANS:
            raise ValueError(f"flip must be yes or no, got {text!r}.")
        return _BOOLEANS[keyword]
    if keyword == "auto":
        return None
    value = _parse_number(column, text, delimiter)
    if column == "seed" and not value.is_integer():
        raise ValueError(f"seed must be an integer, got {text!r}.")
    return int(value) if column == "seed" else value


def _parse_number(column: str, text: str, delimiter: str) -> float:
    """Parse a number with a decimal point or comma, grouped digits, and an optional %, ° or px."""
    digits = re.sub(r"[\s'’]|(?:°|px)$", "", unicodedata.normalize("NFKC", text)).replace("−", "-")
    digits = re.sub(r"^\((.+)\)$", r"-\1", digits)  # an accounting format's negative number
    divisor = 1
    if column in _SHARE_COLUMNS and digits.endswith("%"):
        digits = digits[:-1]
        divisor = 100
    # A point in a comma-separated file is decimal: locales that group with points separate with semicolons.
    separator = "," if delimiter == "," else "[.,]"
    if column in _LARGE_NUMBER_COLUMNS and re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}{separator}\d{{3}}", digits):
        raise ValueError(f"{column} is {text!r}, which is ambiguous. Write it without a thousands separator.")
    if grouped := re.fullmatch(r"[-+]?\d{1,3}([.,])\d{3}(?:(?:\1\d{3})+|(?:\1\d{3})*(?!\1)[.,]\d+)", digits):
        digits = digits.replace(grouped[1], "")
    if not re.fullmatch(r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][-+]?\d{1,2})?", digits):
        raise ValueError(f"{column} must be a number, got {text!r}.")
    return float(digits.replace(",", ".")) / divisor
