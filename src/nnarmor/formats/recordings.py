"""Ordered frames: each subfolder is a recording, and an array is one."""

import re
from pathlib import Path

import numpy as np

from nnarmor.formats.sources import PictureSource, Source


def _natural(name: str) -> list[str | int]:
    """So that frame9 comes before frame10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d{1,18})", name))]


def recordings(source: Source) -> list[np.ndarray]:
    """The rows of each recording, in the order of time."""
    if not isinstance(source, PictureSource) or not all(isinstance(item, str) for item in source.items):
        return [np.arange(len(source))]
    found: dict[Path, list[int]] = {}
    for row in sorted(range(len(source)), key=lambda row: _natural(source.item_name(row))):
        found.setdefault(Path(source.item_name(row)).parent, []).append(row)
    return [np.array(rows) for rows in found.values()]
