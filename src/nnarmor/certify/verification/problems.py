"""Deciding a VNN-LIB property: attack, bound, and split the input where it has few dimensions."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from nnarmor.base.errors import InputError
from nnarmor.base.files import PathLike
from nnarmor.certify.domains.box import Box
from nnarmor.certify.domains.domain import Domain
from nnarmor.certify.domains.linear import Linear
from nnarmor.certify.network import require_same
from nnarmor.certify.onnx_program import flat_program, require_boundable
from nnarmor.certify.properties import Region
from nnarmor.certify.search import search
from nnarmor.certify.verification.common import (
    HOLDS,
    SLOPE_STEPS,
    UNKNOWN,
    VIOLATED,
    bisect,
    domain_name,
    is_late,
    require_float32,
)
from nnarmor.formats.image_input import dimensions
from nnarmor.formats.vnnlib import Case, read_vnnlib
from nnarmor.graph import walk
from nnarmor.runtime.session import Session
from nnarmor.runtime.torch_ops.table import to_tensor

_SPLIT_DIMENSIONS = 32  # past this many free inputs, halving one gains too little
_VALUES = 2**19


@dataclass(frozen=True)
class Decision:
    verdict: str
    method: str | None
    boxes: int
    x: np.ndarray | None = None
    y: np.ndarray | None = None


def _float32_inside(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The float32 numbers in each interval; the nearest one, where it holds none."""
    near_low, near_high = low.astype(np.float32), high.astype(np.float32)
    first = np.where(near_low < low, np.nextafter(near_low, np.float32(np.inf)), near_low)
    last = np.where(near_high > high, np.nextafter(near_high, np.float32(-np.inf)), near_high)
    return np.where(first <= last, first, near_low), np.where(first <= last, last, near_low)


class Problem:
    def __init__(self, model: ir.Model, path: PathLike, domain: type[Domain] | None, seed: int) -> None:
        require_float32(model)
        require_boundable(model, [walk.name_of(value) for value in model.graph.outputs])
        self._inputs = walk.fed_inputs(model.graph)
        declared = [dimensions(value) for value in self._inputs]
        if not declared or any(d is None or None in d[1:] for d in declared):
            raise InputError("--vnnlib needs a model whose inputs have fixed shapes: export it with them.")
        if any(value.dtype is None or not value.dtype.is_floating_point() for value in self._inputs):
            raise InputError("--vnnlib needs a model whose inputs are floats: export it with float32 inputs.")
        self._shapes = [[n or 1 for n in dims or []] for dims in declared]
        self._session, width = Session(model, threads=1), sum(map(math.prod, self._shapes))
        self._cases = read_vnnlib(path, width, len(self._real(np.zeros(width, np.float32))))
        self._program, self._domain = flat_program(model, self._shapes), domain
        self._rng, self._boxes = torch.Generator().manual_seed(seed), 0
        self._found: tuple[np.ndarray, np.ndarray] | None = None

    def _real(self, x: np.ndarray) -> np.ndarray:
        parts = np.split(x, np.cumsum([math.prod(shape) for shape in self._shapes])[:-1])
        feed = {
            walk.name_of(value): part.reshape(shape).astype(value.dtype.numpy())
            for value, part, shape in zip(self._inputs, parts, self._shapes, strict=True)
            if value.dtype
        }
        return np.concatenate([y.ravel() for y in self._session.run(feed).values()])

    def _check(self, case: Case) -> None:
        x = (case.low + (case.high - case.low) * np.linspace(0, 1, 3)[:, None]).astype(np.float32)
        point = to_tensor(x).double()
        for end in self._program.bound(Box(point, point))[0].bounds():
            require_same(end.numpy(), np.stack([self._real(one) for one in x]))

    @staticmethod
    def _distance(case: Case, products: Tensor) -> Tensor:
        """From (boxes, rows) to how far each box is from meeting any clause."""
        gaps = products - to_tensor(case.limits).to(products)
        return gaps[:, None].masked_fill(~to_tensor(case.clauses), -torch.inf).amax(2).amin(1)

    def _slack(
        self, case: Case, centre: Tensor, half: Tensor, domain: type[Domain], steps: int = 0
    ) -> Tensor:
        self._boxes += len(centre)
        [y] = self._program.bound(domain.enclose(centre, half), rounding=True)
        rows = to_tensor(case.rows)[:, None].expand(-1, len(centre), -1)
        lowest = y.lowest(rows)
        if steps and isinstance(y, Linear):
            lowest = y.optimised(rows, steps, lowest, to_tensor(case.limits)[:, None])
        return self._distance(case, lowest.T)

    def _attack(self, case: Case, centre: Tensor, half: Tensor, steps: int) -> bool:
        rows = to_tensor(case.rows.T).float()

        def harm(x: Tensor) -> Tensor:
            return -self._distance(case, self._program.exact(x)[0] @ rows)

        points, found = search(Region(centre.float(), half.float(), None, None), harm, steps, self._rng)
        assert found is not None
        for index in found.argsort(descending=True)[:4]:
            x = points[index].numpy().clip(*_float32_inside(case.low, case.high))
            if found[index] > -1e-4 and case.is_unsafe(y := self._real(x)):
                self._found = x, y
                return True
        return False

    def _restarts(self, case: Case, centre: Tensor, half: Tensor) -> bool:
        count = int(np.clip(2 * _VALUES // self._program.size, 1, 1000))
        return self._attack(case, centre.expand(count, -1), half.expand(count, -1), 30)

    def _decide(self, case: Case) -> str | None:
        """The method that proved it, if one did."""
        low, high = (  # the model may be given the float32 number nearest to an end
            to_tensor(outer(end, end.astype(np.float32)))[None]
            for outer, end in ((np.minimum, case.low), (np.maximum, case.high))
        )
        centre, half = (low + high) / 2, (high - low) / 2
        stages: list[tuple[type[Domain], int]] = [(Box, 0), (Linear, 0), (Linear, 5 * SLOPE_STEPS)]
        for domain, steps in [(self._domain, 0)] if self._domain else stages:
            if self._slack(case, centre, half, domain, steps) > 0:
                return domain_name(domain)
            if is_late() or self._restarts(case, centre, half):
                return None
        if int((high > low).sum()) > _SPLIT_DIMENSIONS:
            any(is_late() or self._restarts(case, centre, half) for _ in range(10))
            return None

        def slack(owner: Tensor, centre: Tensor, half: Tensor) -> Tensor:
            return self._slack(case, centre, half, self._domain or Linear)

        def probe(owner: Tensor, centre: Tensor, half: Tensor) -> list[int]:
            return [0] if self._attack(case, centre, half, 6) else []

        batch = int(np.clip(_VALUES // (4 * self._program.size), 2, 256))
        return "splitting" if bisect(slack, probe, low, high, batch, math.inf, True)[0] else None

    @torch.no_grad()
    def decide(self) -> Decision:
        self._check(self._cases[0])
        methods: list[str | None] = []
        for case in self._cases if len(self._cases) > 1 else ():  # a hard proof must not hide an easy attack
            low, high = to_tensor(case.low)[None], to_tensor(case.high)[None]
            if is_late() or self._restarts(case, (low + high) / 2, (high - low) / 2):
                break
        for case in self._cases:
            methods.append(None if self._found or is_late() else self._decide(case))
        if self._found:
            return Decision(VIOLATED, "attack", self._boxes, *self._found)
        if None in methods:
            return Decision(UNKNOWN, None, self._boxes)
        return Decision(HOLDS, "splitting" if "splitting" in methods else methods[-1], self._boxes)
