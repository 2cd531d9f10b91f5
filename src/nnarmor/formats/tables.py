"""CSV files and class lists, as spreadsheets and text editors save them."""

import codecs
import csv
import io
import json
import os
import re
from pathlib import Path, PurePosixPath

from nnarmor.base import limits
from nnarmor.base.errors import InputError, one_line, some, warn
from nnarmor.base.files import PathLike, existing
from nnarmor.formats.pictures import SUFFIXES

_LABEL_HEADINGS = re.compile(r"(class|label|target|category|y)(e?s)?([ _]?(id|index|name)s?)?", re.I)
_NAME_HEADINGS = re.compile(r"((class|label|category)[ _]?)?name", re.I)
_LIST_HEADINGS = re.compile(r"(.*\b(class(es)?|labels?|categor(y|ies))([ _]?(names?|list))?|names?):?", re.I)


def read_text(path: Path) -> str:
    """Text in UTF-8, UTF-16 or Windows' Western encoding, with plain line ends and no BOM."""
    if not path.is_file() or path.stat().st_size > limits.TEXT_BYTES:
        raise InputError(f"{path} is not a text file of at most {limits.TEXT_BYTES:,} bytes: check the path.")
    raw = path.read_bytes()
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError(f"{path} is not a text file: save it as CSV or plain text in UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text).rstrip("\x1a")


def _rows(path: Path, text: str, delimiter: str) -> list[list[str]]:
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return [[cell.strip() for cell in row] for row in reader]
    except csv.Error as error:
        raise InputError(f"{path} is not a readable CSV ({one_line(error)}): save it again.") from error


def _is_picture(cell: str) -> bool:
    return PurePosixPath(cell).suffix.lower() in SUFFIXES


def _is_file(listing: Path, cell: str) -> bool:
    return os.path.isfile(listing.parent / cell)  # noqa: PTH113 (Path.is_file raises on a very long name)


def _label_column(path: Path, above: list[list[str]], body: list[list[str]], paths: int) -> int | None:
    used = sorted({i for row in body for i, cell in enumerate(row) if cell} - {paths})
    heading = next((row for row in reversed(above) if len(row) > paths and sum(map(bool, row)) > 1), [])
    named = [i for i in used if i < len(heading) and _LABEL_HEADINGS.fullmatch(heading[i])]
    if len(used) > 1 and not named:
        raise InputError(f"{path} has {len(used)} columns beside the paths: head the right one 'label'.")
    return next(iter(named or used), None)


def read_image_list(path: Path) -> tuple[list[str], list[str] | None]:
    """The paths in a CSV, and their labels if it has any. Rows above the first path are headings."""
    text = read_text(path)

    def merit(rows: list[list[str]]) -> tuple[int, int]:
        found = [row for row in rows if any(map(_is_picture, row))]
        return len(found), sum(len(row) > 1 for row in found)

    def on_disk(rows: list[list[str]]) -> int:
        return sum(_is_picture(cell) and _is_file(path, cell) for row in rows[:20] for cell in row)

    rows = max((_rows(path, text, delimiter) for delimiter in ",;\t|"), key=merit)
    if not merit(rows)[1]:  # one column, unless spaces part the columns
        spaced = _rows(path, text, " ")
        rows = spaced if not merit(rows)[0] or on_disk(spaced) > on_disk(rows) else rows
    rows = [row for row in rows if any(row) and not (row[0].startswith("#") and not _is_picture(row[0]))]
    start = next((i for i, row in enumerate(rows) if any(map(_is_picture, row))), None)
    if start is None:
        raise InputError(f"{path} lists no image files: give rows like cats/1.png,cat.")
    paths = next(i for i, cell in enumerate(rows[start]) if _is_picture(cell))
    # A file with an unknown suffix above the first picture is a row to check, not a heading.
    listed = (i for i, row in enumerate(rows[:start]) if len(row) > paths and _is_file(path, row[paths]))
    start = next(listed, start)
    body = [row for row in rows[start:] if row not in rows[:start]]  # joined files repeat their heading
    labels = _label_column(path, rows[:start], body, paths)

    def column(index: int) -> list[str]:
        return [row[index] if index < len(row) else "" for row in body]

    def located(name: str) -> str:
        as_written = path.parent / name
        return str(
            as_written if "\\" not in name or as_written.exists() else path.parent / name.replace("\\", "/")
        )

    return [located(name) for name in column(paths)], None if labels is None else column(labels)


def _json_classes(text: str) -> list[str] | None:
    """A list of names, or a table between numbers and names in either direction."""
    try:
        found = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if isinstance(found, dict):
        pairs = [(k, v) if k.isdecimal() else (str(v), k) for k, v in found.items()]
        found = [name for _, name in sorted(pairs, key=lambda pair: (len(pair[0]), pair[0]))]
    if not isinstance(found, list):
        return None
    return [str(name[-1] if isinstance(name, list) and name else name) for name in found]


def _without_numbers(lines: list[str]) -> list[str]:
    """Drop a first or last column that counts from 0 or 1. Names like "20 km/h" keep their numbers."""
    first = r'"?(?P<number>\d{1,9})"?\s*[,;:|\s]\s*(?P<name>.+)'
    last = r'(?P<name>.+?)\s*[,;:|\t]\s*"?(?P<number>\d{1,9})"?'
    for form in (first, last):
        found = [re.fullmatch(form, line) for line in lines]
        names = {int(match["number"]): match["name"] for match in found if match}
        counts = len(names) > 1 and min(names) < 2 and max(names) - min(names) + 1 == len(names)
        if counts and all(found[-len(names) :]) and (len(set(names.values())) > 1 or min(names) == 0):
            return [names[number] for number in sorted(names)]
    return lines


def _text_classes(path: Path, text: str, count: int | None) -> list[str]:
    lines = [line.strip().strip(",;").strip() for line in text.split("\n")]
    titled = "" in lines[1:4] and count == sum(map(bool, lines[lines.index("", 1) :]))
    lines = lines[lines.index("", 1) :] if titled else lines
    lines = [line for line in lines if line and not line.startswith(("# ", "sep="))]
    if len(lines) == 1 and count != 1:
        lines = [name for name in re.split(r"\s*[,;\t]\s*", lines[0]) if name]
    for delimiter in ",;\t":  # a table with a heading: keep the names, and the numbers if it has any
        heading, *body = _rows(path, "\n".join(lines), delimiter) or [[]]
        named = [i for i, cell in enumerate(heading) if _NAME_HEADINGS.fullmatch(cell)]
        if len(heading) > 2 and named and all(len(row) > named[0] for row in body):
            ids = [i for i, cell in enumerate(heading[: named[0]]) if re.search("id$|index", cell, re.I)]
            lines = [" ".join(row[i] for i in (*ids[:1], named[0])) for row in body]
    lines = [
        line[1:-1].replace('""', '"') if re.fullmatch('".*"', line) else line
        for line in _without_numbers(lines)
    ]
    if lines and _LIST_HEADINGS.fullmatch(lines[0]):
        if len(lines) != count:
            return lines[1:]
        warn(f"{path} starts with {lines[0]!r}, which counts as a class: if it is a heading, one is missing.")
    return lines


def read_classes(source: PathLike, count: int | None) -> tuple[str, ...]:
    """Class names in label order: one a line, with or without its number, or JSON. `count` is the model's."""
    path = existing(source, "class list")
    text = read_text(path)
    names = _json_classes(text) or _text_classes(path, text, count)
    if not names or count not in (None, len(names)):
        raise InputError(
            f"{path} lists {len(names)} classes ({some(names, 3)}) and the model has {count}: "
            "give one name a line, and nothing else."
        )
    return tuple(names)
