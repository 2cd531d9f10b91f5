"""CSV files and class lists, as spreadsheets and text editors save them."""

import codecs
import csv
import io
import re
from pathlib import Path, PurePosixPath

from nnarmor.base import limits
from nnarmor.base.errors import InputError, one_line, some
from nnarmor.base.files import PathLike, existing
from nnarmor.formats.pictures import SUFFIXES

_LABEL_HEADINGS = re.compile(r"(class|label|target|category|y)(e?s)?([ _]?(id|index|name)s?)?", re.I)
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

    rows = max((_rows(path, text, delimiter) for delimiter in ",;\t|"), key=merit)
    if not merit(rows)[0]:
        rows = _rows(path, text, " ")
    rows = [row for row in rows if any(row) and not (row[0].startswith("#") and not _is_picture(row[0]))]
    start = next((i for i, row in enumerate(rows) if any(map(_is_picture, row))), None)
    if start is None:
        raise InputError(f"{path} lists no image files: give rows like cats/1.png,cat.")
    paths = next(i for i, cell in enumerate(rows[start]) if _is_picture(cell))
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


def read_classes(source: PathLike, count: int | None) -> tuple[str, ...]:
    """Class names in label order: one a line, with or without its number. `count` is the model's."""
    path = existing(source, "class list")
    lines = [line.strip().strip(",;").strip() for line in read_text(path).split("\n")]
    titled = "" in lines[1:4] and count == sum(map(bool, lines[lines.index("", 1) :]))
    lines = lines[lines.index("", 1) :] if titled else lines
    lines = [line for line in lines if line and not line.startswith(("# ", "sep="))]
    if len(lines) == 1 and count != 1:
        lines = [name for name in re.split(r"\s*[,;\t]\s*", lines[0]) if name]
    numbered = [re.fullmatch(r'"?(\d+)"?\s*[,;:|\s]\s*(.+)', line) for line in lines]
    names = {int(match[1]): match[2] for match in numbered if match}
    if len(names) > 1 and all(numbered[-len(names) :]) and max(names) - min(names) + 1 == len(names):
        lines = [names[number] for number in sorted(names)]
    lines = [line[1:-1].replace('""', '"') if re.fullmatch('".*"', line) else line for line in lines]
    if lines and len(lines) != count and _LIST_HEADINGS.fullmatch(lines[0]):
        lines = lines[1:]
    if not lines or count not in (None, len(lines)):
        raise InputError(
            f"{path} lists {len(lines)} classes ({some(lines, 3)}) and the model has {count}: "
            "give one name a line, and nothing else."
        )
    return tuple(lines)
