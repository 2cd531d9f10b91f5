"""Which mutants to try next. A goal is a seed and a wrong class.

Each seed first meets some corners of the bounds. Then most parents are the mutants that came nearest to a
goal that is still open, and some are those that covered a new neuron. The blind search draws the same
corners and mutations, but its parents at random.
"""

from dataclasses import dataclass, fields

import numpy as np

from nnarmor.evaluation.fuzzing.mutations import WIDTH, corners, mutated

ROUND = 64
_CORNERS = 20  # for each seed, before any mutation
_FRESH, _COVERING = 0.25, 0.03  # the shares of later queries that are new corners, and children of the queue
_PATIENCE = 0.03  # each try that fails lowers a goal's standing by this many typical steps
_KEPT = 32  # mutants of each seed, for the blind search


@dataclass
class Search:
    """All fields are arrays, so that a search is saved as it is."""

    nearness: np.ndarray  # (seeds, classes): the best margin so far, -inf for what is no goal
    best: np.ndarray  # the point that gave it
    tries: np.ndarray
    covered: np.ndarray
    queue: np.ndarray  # rows of a seed and a point
    earlier: np.ndarray  # (seeds, _KEPT, WIDTH)
    asked: np.ndarray  # queries for each seed

    @classmethod
    def begin(cls, goals: np.ndarray, neurons: int) -> "Search":
        seeds = len(goals)
        nearness, best = np.where(goals, -1e9, -np.inf), np.zeros((*goals.shape, WIDTH), np.float32)
        rest = (
            np.zeros(neurons, bool),
            np.zeros((0, 1 + WIDTH)),
            np.zeros((seeds, _KEPT, WIDTH)),
            np.zeros(seeds, np.int64),
        )
        return cls(nearness, best, np.zeros(goals.shape), *rest)

    def arrays(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def propose(self, count: int, blind: bool, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Seeds, and a point for each."""
        done, (total, classes) = int(self.asked.sum()), self.nearness.shape
        if done < _CORNERS * total:
            return (done + np.arange(count)) % total, corners(count, rng)
        seeds, how = rng.integers(total, size=count), rng.random(count)
        parents = self.earlier[seeds, rng.integers(self.asked[seeds].clip(1, _KEPT))]
        if not blind and (open_ := np.flatnonzero(self.nearness > -np.inf)).size:
            margins = self.nearness.ravel()[open_]
            step = np.median(np.abs(margins)) / 4 + 1e-6
            standing = (
                margins / step - _PATIENCE * self.tries.ravel()[open_] + 0.3 * rng.gumbel(size=len(open_))
            )
            goals = np.resize(open_[np.argsort(-standing)[:count]], count)
            np.add.at(self.tries.ravel(), goals, 1)
            seeds, parents = goals // classes, self.best.reshape(-1, WIDTH)[goals].astype(np.float64)
            if len(self.queue):
                queued = self.queue[rng.integers(len(self.queue), size=count)]
                seeds[how < _COVERING] = queued[how < _COVERING, 0]
                parents[how < _COVERING] = queued[how < _COVERING, 1:]
        return seeds, np.where((how > 1 - _FRESH)[:, None], corners(count, rng), mutated(parents, rng))

    def learn(
        self,
        seeds: np.ndarray,
        points: np.ndarray,
        margins: np.ndarray,
        active: np.ndarray,
        found: np.ndarray,
    ) -> None:
        """`active` marks the neurons that each mutant covers, and `found` is the goal that it met, or -1."""
        for seed, point, margin, neurons, goal in zip(seeds, points, margins, active, found, strict=True):
            self.earlier[seed, self.asked[seed] % _KEPT] = point
            self.asked[seed] += 1
            better = (margin > self.nearness[seed]) & (self.nearness[seed] > -np.inf)
            self.nearness[seed, better], self.best[seed, better] = margin[better], point
            if goal >= 0:
                self.nearness[seed, goal] = -np.inf
            if (neurons & ~self.covered).any():
                self.covered |= neurons
                self.queue = np.vstack([self.queue, [seed, *point]])
