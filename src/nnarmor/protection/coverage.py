"""The share of single flipped bits that change a signature, found by flipping them in the real kernel.

C parts into pieces that are checked apart from each other. A fault in a register reaches one piece, and one
in memory a row or a column of them, so only those are run.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnarmor.base.rates import lower_bound
from nnarmor.kernels.catalogue import NO_FAULT, REGISTERS, RegisterFault, Signature
from nnarmor.kernels.cpu import Cpu
from nnarmor.kernels.cuda import Cuda

Kernel = Cpu | Cuda

# `results` are finished sums. The last three strike during one multiply-add.
SITES = ("activations", "weights", "results", *(f"{name} register" for name in REGISTERS))
EXHAUSTIVE = 8192  # a site with no more faults than this has them all tried


@dataclass(frozen=True)
class Share:
    value: float
    lower_bound: float  # one-sided at 95%; the value itself where every fault is accounted for


def _axes(site: str, m: int, n: int, k: int) -> tuple[int, int, int, int]:
    """The site's faults as a grid of row, column, step and bit."""
    return 1 if site == "weights" else m, 1 if site == "activations" else n, 1 if site == "results" else k, 32


class Bench:
    """One product, whose operands may be struck."""

    def __init__(self, kernel: Kernel, a: np.ndarray, b: np.ndarray, diagnostic: str) -> None:
        self._kernel, self._diagnostic = kernel, diagnostic
        self._a, self._b = np.array(a, np.float32, order="C"), np.array(b, np.float32, order="C")
        self._packed: np.ndarray | None = None
        if isinstance(kernel, Cpu):  # as in a native model, where ABFT's sums of the weights are stored too
            self._geometry = kernel.matrices(self._a, self._b)
            self._packed = kernel.pack(self._geometry, self._b.T)
        self._clean = self._signature()

    def _signature(self, fault: RegisterFault = NO_FAULT) -> Signature:
        if isinstance(self._kernel, Cpu) and self._packed is not None:
            call = self._kernel.prepare(
                self._geometry, self._a, self._packed, self._diagnostic, None, 1, fault
            )
            return call()[1]
        return self._kernel.matmul(self._a, self._b, self._diagnostic, fault)[1]

    def detects(self, site: str, row: int, column: int, step: int, bit: int) -> bool:
        if site not in ("activations", "weights"):
            register = "accumulators" if site == "results" else site.split()[0]
            step = len(self._b) - 1 if site == "results" else step
            return (
                self._signature(RegisterFault(1 + REGISTERS.index(register), row, column, step, bit))
                != self._clean
            )
        if site == "activations":
            words = self._a[row, step : step + 1].view(np.uint32)
        elif isinstance(self._kernel, Cpu) and self._packed is not None:
            words = self._packed[self._kernel.packed_place(self._geometry, column, step) :][:1].view(
                np.uint32
            )
        else:
            words = self._b[step, column : column + 1].view(np.uint32)
        words ^= np.uint32(1 << bit)
        found = self._signature()
        words ^= np.uint32(1 << bit)
        return found != self._clean

    def grid(self, site: str) -> np.ndarray:
        """Every fault of the site, and whether it is detected."""
        axes = _axes(site, len(self._a), self._b.shape[1], len(self._b))
        return np.array([self.detects(site, *place) for place in np.ndindex(axes)]).reshape(axes)


class Coverage:
    """Of one kernel. It remembers the pieces of zeros that it has tried, since layers share their shapes."""

    def __init__(self, kernel: Kernel, faults: int, seed: int) -> None:
        self._kernel, self._faults, self._rng = kernel, faults, np.random.default_rng(seed)
        self._grids: dict[tuple[str, str, int, int, int], np.ndarray] = {}

    def _grid(self, diagnostic: str, site: str, m: int, n: int, k: int) -> np.ndarray:
        if (key := (diagnostic, site, m, n, k)) not in self._grids:
            self._grids[key] = Bench(self._kernel, np.zeros((m, k)), np.zeros((k, n)), diagnostic).grid(site)
        return self._grids[key]

    def by_blocks(self, diagnostic: str, site: str, m: int, n: int, k: int) -> float:
        """On zeros, from one piece of each shape (equations 1 to 4 of Fernández et al.).

        A fault in memory counts once, however many pieces of its row or column detect it.
        """
        heights, widths = (Counter(np.diff(edges).tolist()) for edges in self._kernel.edges(m, n, diagnostic))
        grids = {(h, w): self._grid(diagnostic, site, h, w, k) for h in heights for w in widths}
        if site == "activations":
            found = sum(
                count * np.any([grids[h, w] for w in widths], 0).sum() for h, count in heights.items()
            )
        elif site == "weights":
            found = sum(
                count * np.any([grids[h, w] for h in heights], 0).sum() for w, count in widths.items()
            )
        else:
            found = sum(heights[h] * widths[w] * grid.sum() for (h, w), grid in grids.items())
        return float(found / np.prod(_axes(site, m, n, k), dtype=float))

    def _sampled(
        self, a: np.ndarray, b: np.ndarray, diagnostic: str, sites: list[str]
    ) -> Iterator[list[bool]]:
        """Each draw tries all the sites in one piece, and so shares its fault-free run."""
        edges = self._kernel.edges(len(a), b.shape[1], diagnostic)
        draws = self._rng.integers(0, (len(a), b.shape[1], len(b), 32), (self._faults, 4)).tolist()

        def piece(draw: list[int]) -> tuple[int, int]:
            return bisect.bisect(edges[0], draw[0]), bisect.bisect(edges[1], draw[1])

        for (i, j), group in itertools.groupby(sorted(draws, key=piece), piece):
            rows, columns = slice(*edges[0][i - 1 : i + 1]), slice(*edges[1][j - 1 : j + 1])
            bench = Bench(self._kernel, a[rows], b[:, columns], diagnostic)
            for row, column, step, bit in group:
                place = row - rows.start, column - columns.start, step, bit
                found = [bench.detects(site, *place) for site in sites]
                for index, site in enumerate(sites):  # the other pieces that read the same memory
                    if not found[index] and site == "activations" and len(edges[1]) > 2:
                        found[index] = Bench(self._kernel, a[rows], b, diagnostic).detects(site, *place)
                    elif not found[index] and site == "weights" and len(edges[0]) > 2:
                        found[index] = Bench(self._kernel, a, b[:, columns], diagnostic).detects(site, *place)
                yield found

    def measure(self, a: np.ndarray, b: np.ndarray, diagnostic: str) -> dict[str, Share]:
        (m, k), n, shares = a.shape, b.shape[1], {}
        height, width = (edges[1] for edges in self._kernel.edges(m, n, diagnostic))
        zeros = not (a.any() or b.any())
        for site in SITES:
            if zeros and np.prod(_axes(site, height, width, k)) <= EXHAUSTIVE:
                shares[site] = Share(*[self.by_blocks(diagnostic, site, m, n, k)] * 2)
            elif np.prod(_axes(site, m, n, k), dtype=float) <= EXHAUSTIVE:
                shares[site] = Share(*[float(Bench(self._kernel, a, b, diagnostic).grid(site).mean())] * 2)
        if rest := [site for site in SITES if site not in shares]:
            for site, hits in zip(
                rest, np.sum(list(self._sampled(a, b, diagnostic, rest)), 0).tolist(), strict=True
            ):
                shares[site] = Share(hits / self._faults, lower_bound(hits, self._faults))
        return {site: shares[site] for site in SITES}
