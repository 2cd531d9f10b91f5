"""From labels as users write them to the model's class numbers. An unknown label is -1."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from nnarmor.base.errors import some, warn
from nnarmor.formats.sources import PictureSource, Source


def _key(name: str) -> str:
    """macOS and Windows spell accents in file names differently."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def _number(name: str) -> int | None:
    match = re.fullmatch(r"\s*\+?(\d{1,9})([.,]0*)?\s*", name)
    return int(match[1]) if match else None


def resolve_labels(
    source: Source, classes: Sequence[str] | None, count: int
) -> tuple[np.ndarray | None, tuple[str, ...] | None]:
    """Each image's class among the model's `count`, and the class names if the source gives them."""
    if source.labels is None:
        return None, None
    if isinstance(source.labels, np.ndarray) and source.labels.dtype.kind == "i":
        labels = source.labels
        if labels.max() >= count:
            warn(f"Labels in {source.name} reach {labels.max()}, past the model's {count} classes: ignored.")
            return None, None
        return labels, None
    used = sorted(set(map(str, source.labels)) - {""})
    folders = source.folders if isinstance(source, PictureSource) else None
    every = folders if folders and len(folders) == count else used
    exact = {name: index for index, name in enumerate(classes or ())}
    loose = {_key(name): index for name, index in exact.items()}
    numbers = {name: number for name in used if (number := _number(name)) is not None and number < count}
    names = None
    if len(numbers) == len(used) and not folders and not all(name in exact for name in used):
        table = numbers
    elif any(_key(name) in loose for name in used):
        table = {name: exact.get(name, loose[_key(name)]) for name in used if _key(name) in loose}
    elif len(every) == count and (not classes or len(numbers) < len(used)) and (folders or not numbers):
        table, names = {name: index for index, name in enumerate(every)}, tuple(every)
    else:
        table = numbers if len(numbers) == len(used) else {}
    if unknown := [name for name in used if name not in table]:
        warn(
            f"The labels {some(unknown, 4)} in {source.name} match none of the model's {count} classes and "
            "are ignored: list the classes in order with --classes."
        )
    return (np.array([table.get(str(name), -1) for name in source.labels]) if table else None), names
