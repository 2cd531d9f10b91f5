"""`nnarmor attack`."""

import time
from dataclasses import dataclass, field
from typing import Unpack

import numpy as np

from nnarmor.attacks.attack import Target
from nnarmor.attacks.specs import parse_attack
from nnarmor.attacks.square import Square
from nnarmor.base.errors import InputError
from nnarmor.base.files import PathLike
from nnarmor.base.rates import Estimate, rate
from nnarmor.base.result import Result
from nnarmor.formats.bundles import write_arrays
from nnarmor.formats.models import ModelLike
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.formats.sources import Data
from nnarmor.runtime.deployed import open_deployed
from nnarmor.runtime.diagnose import check_preprocessing
from nnarmor.sanitizers.explain import check_values
from nnarmor.sanitizers.gate import Gate


@dataclass(frozen=True)
class Attacked(Result):
    """`tried` counts the images that were answered rightly. `silent` is the share that won with no alarm."""

    attack: str
    tried: int
    wins: int
    success: Estimate | None
    silent: Estimate | None
    queries: int | None  # all that a query-based attack sent
    gate: dict[str, int] | None  # its counts
    seconds: float
    skipped: dict[str, str]
    seed: int
    _arrays: dict[str, np.ndarray] = field(repr=False)

    def arrays(self) -> dict[str, np.ndarray]:
        """For each win: `x` as the model takes it, the label `y`, its row `seed`, `answer` and `alarm`."""
        return self._arrays

    def save(self, path: PathLike) -> None:
        write_arrays(path, self._arrays)


def attack(
    model: ModelLike,
    data: Data,
    attack: str,
    *,
    queries: int | None = None,
    gate: bool = False,
    memory: int | None = None,
    samples: int = 1000,
    seed: int = 0,
    **options: Unpack[ReadOptions],
) -> Attacked:
    """Attack at most `samples` images of `data`, and keep the inputs that won."""
    start, chosen = time.monotonic(), parse_attack(attack, queries)
    if (gate or queries) and not isinstance(chosen, Square):
        raise InputError(
            "--gate and --queries belong to the square attack, which works by queries: drop them."
        )
    if samples < 1 or (memory is not None and not gate):
        raise InputError("Give --samples from 1, and --memory only with --gate.")
    subject = open_deployed(model, data, None, 1, **options)
    door = Gate(subject, None if subject.hardened else data, memory=memory, seed=seed) if gate else None
    target = Target(subject, check_values(subject.model), door.query if door else None)
    images = subject.images(data)
    chosen.prepare(target)
    check_preprocessing(subject, images)
    blank, nothing = subject.noise(1)[subject.image.name][:0], np.zeros(0, np.int64)
    tried, parts = 0, [(blank, nothing, nothing, nothing, nothing.astype(bool))]
    for one in chosen.run(target, images, images.spread(samples, seed), seed, attack):
        tried += int(one.right.sum())
        parts.append(
            (
                one.batch.x[one.won],
                *(a[one.won] for a in (one.labels, one.batch.rows, one.answers, one.alarms)),
            )
        )
    arrays = dict(
        zip(("x", "y", "seed", "answer", "alarm"), map(np.concatenate, zip(*parts, strict=True)), strict=True)
    )
    wins = len(arrays["y"])
    silent = rate(wins - int(arrays["alarm"].sum()), tried) if subject.hardened else None
    sent, seconds = target.queries if isinstance(chosen, Square) else None, time.monotonic() - start
    counts = door.counts if door else None
    return Attacked(
        attack, tried, wins, rate(wins, tried), silent, sent, counts, seconds, images.skipped, seed, arrays
    )
