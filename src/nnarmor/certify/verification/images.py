"""A verdict for each image: cheap bounds first, then an attack, then tighter bounds on what is left."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from nnarmor.attacks.attack import Target, pixels_of
from nnarmor.base import limits
from nnarmor.base.errors import warn
from nnarmor.certify.domains.box import Box
from nnarmor.certify.domains.domain import ULP, Domain
from nnarmor.certify.domains.linear import DEADLINE, Linear
from nnarmor.certify.domains.zonotope import HybridZonotope
from nnarmor.certify.frontends import margin_rows
from nnarmor.certify.network import Network, require_same
from nnarmor.certify.properties import Property, Region
from nnarmor.certify.search import log_odds, search, two_sided
from nnarmor.certify.verification.common import SLOPE_STEPS, bisect, domain_name, is_late, require_float32
from nnarmor.formats.images import Feed
from nnarmor.runtime.subject import Subject
from nnarmor.runtime.torch_ops.table import to_tensor

_ATTACKS = (20, 50)  # steps of each restart
_VALUES = 2**22  # elements of all the values of the images that are bounded together
_SPLIT_GENERATORS, _SPLIT_BOXES = 4, 128
_LARGE = 100_000  # values in a network for which the tight domains may take minutes an image


@dataclass
class Findings:
    """For one batch. `method` says what decided each image, and is empty where nothing has."""

    feed: Feed
    labels: np.ndarray
    answers: np.ndarray
    method: np.ndarray
    holds: np.ndarray
    counterexamples: np.ndarray  # as the model takes them; the clean image where there is none
    fooled: np.ndarray  # the model's answer to each of those

    @property
    def violated(self) -> np.ndarray:
        return self.fooled != self.labels

    @property
    def open(self) -> Tensor:
        return to_tensor(np.flatnonzero(~self.holds & ~self.violated))


class Verifier:
    """With no `domain`, it tries all that it has."""

    def __init__(self, subject: Subject, domain: type[Domain] | None, seed: int) -> None:
        require_float32(subject.model)
        self.network, self._target = Network.of_onnx(subject), Target(subject)
        self._subject, self._domain, self._rng = subject, domain, torch.Generator().manual_seed(seed)
        self._checked = False
        if (
            domain not in (Box, HybridZonotope)
            and self.network.program.size > _LARGE
            and DEADLINE.get() == math.inf
        ):
            warn("Bounding this large network may take minutes an image: give --timeout or --domain box.")

    def _real_logits(self, feed: Feed) -> np.ndarray:
        return self._target.classifier.rows(self._target.session.run(feed))

    def _check(self, pixels: Tensor, others: list[Tensor], real: np.ndarray) -> None:
        require_same(self.network.logits(pixels, others).numpy(), real)
        if not self._checked:
            few = pixels[:4].double()
            for end in self.network.bound(Box(few, few), [x[:4] for x in others]).bounds():
                require_same(two_sided(end).numpy(), real[:4])
        self._checked = True

    @torch.no_grad()
    def examine(self, feed: Feed, labels: np.ndarray | None, wanted: Property) -> Findings:
        """An image with no label is held to the model's own answer."""
        x, real = feed[self._subject.image.name], self._real_logits(feed)
        pixels_of(self._subject, x)  # refuses images outside the pixel range
        pixels, others = to_tensor(self._subject.pixels.from_input(x)).double(), self.network.others(feed)
        self._check(pixels.float(), others, real)
        answers = real.argmax(1)
        labels = answers if labels is None else np.where(labels < 0, answers, labels)
        method = np.where(answers != labels, "misclassified", "").astype(object)
        found = Findings(feed, labels, answers, method, np.zeros(len(x), bool), x.copy(), answers.copy())
        job = _Job(self, found, wanted.region(pixels), others)
        if self._domain in (None, Box):
            job.prove(Box)
        for steps in _ATTACKS:
            job.attack(steps, self._rng)
        if self._domain is None:
            job.prove(Linear, SLOPE_STEPS)
            job.split()
        elif self._domain is not Box:
            job.prove(self._domain)
        return found

    def confirm(self, found: Findings, rows: Tensor, points: Tensor, region: Region) -> None:
        """Record the points that fool the real model."""
        index, subject = rows.numpy(), self._subject
        x = subject.pixels.to_input(points.numpy())
        if x.dtype.kind in "iu":  # whole numbers: round towards the clean image, which stays inside a ball
            clean = found.feed[subject.image.name][index]
            exact = subject.image.from_planes(points.numpy() * subject.pixels.gain + subject.pixels.offset)
            x = (
                subject.pixels.cast(clean + np.trunc((exact - clean) * (1 + 1e-6)))
                if region.generators is None
                else x
            )
        feed = {**self._target.session.take(found.feed, index), subject.image.name: x}
        answers = self._real_logits(feed).argmax(1)
        won = answers != found.labels[index]
        found.counterexamples[index[won]], found.fooled[index[won]] = x[won], answers[won]
        found.method[index[won]] = "attack"


class _Job:
    """The stages, for one batch."""

    def __init__(self, verifier: Verifier, found: Findings, region: Region, others: list[Tensor]) -> None:
        self._verifier, self._network, self._found = verifier, verifier.network, found
        self._region, self._others, self._labels = region, others, to_tensor(found.labels)
        # The images reached us in float32, and an integer input rounds whatever it is given.
        scale = self._network.subject.pixels
        self._blur = 2 * ULP * (1 + float(np.abs(scale.offset / scale.gain).max()))
        if scale.image.dtype.kind in "iu" and region.generators is not None:
            self._blur += 0.5 / float(scale.gain.min())

    def _others_of(self, rows: Tensor) -> list[Tensor]:
        return [x[rows] for x in self._others]

    def _slack(self, rows: Tensor, region: Region, domain: type[Domain], steps: int = 0) -> Tensor:
        """The least margin of each image's label over any other class."""
        value = region.of(domain)
        value = value.widened(torch.full_like(region.centre, self._blur))
        logits = self._network.bound(value, self._others_of(rows), rounding=True)
        labels, classes = self._labels[rows], self._network.classifier.classes
        worst = []
        for part in torch.arange(classes).split(max(1, _VALUES // (len(rows) * classes))):
            every = margin_rows(labels, logits.like, part)
            margins = logits.lowest(every).masked_fill(part[:, None] == labels, torch.inf)
            doubtful = int((~(margins > 0)).sum(0).max())
            if steps and doubtful and isinstance(logits, Linear):
                index = margins.nan_to_num(-torch.inf).topk(doubtful, 0, largest=False).indices
                better = logits.optimised(
                    every[index, torch.arange(len(rows))], steps, margins.gather(0, index)
                )
                margins = margins.scatter(0, index, better)
            worst.append(margins.amin(0))
        return functools.reduce(torch.minimum, worst)

    def _together(self, domain: type[Domain]) -> int:
        """How many images fit in memory at once."""
        program, region = self._network.program, self._region
        if issubclass(domain, HybridZonotope):
            symbols = (0 if region.generators is None else len(region.generators)) + 1
            symbols += 0 if domain is HybridZonotope else region.centre[0].numel() + program.size // 8
            return max(
                1, limits.ZONOTOPE_BYTES // (64 * symbols * max(program.widest, region.centre[0].numel()))
            )
        return max(1, (_VALUES if domain is Box else _VALUES // 16) // program.size)

    def prove(self, domain: type[Domain], steps: int = 0) -> None:
        for rows in self._found.open.split(self._together(domain)):
            if len(rows) and (domain is Box or not is_late()):
                self._record(
                    domain_name(domain), rows[self._slack(rows, self._region.take(rows), domain, steps) > 0]
                )

    def _record(self, name: str, rows: Tensor) -> None:
        self._found.holds[rows.numpy()], self._found.method[rows.numpy()] = True, name

    def _harm(self, rows: Tensor) -> Callable[[Tensor], Tensor]:
        others, labels = self._others_of(rows), self._labels[rows]
        return lambda x: log_odds(self._network.logits(x.float(), others), labels)

    def _try(self, rows: Tensor, points: Tensor, harm: Tensor | None) -> None:
        assert harm is not None
        if (near := harm > -1e-4).any():
            self._verifier.confirm(self._found, rows[near], points[near], self._region)

    def attack(self, steps: int, rng: torch.Generator) -> None:
        for rows in self._found.open.split(max(1, 4 * _VALUES // self._network.program.size)):
            if len(rows) and not is_late():
                self._try(rows, *search(self._region.take(rows), self._harm(rows), steps, rng))

    def split(self) -> None:
        """Halve the coefficients of a property that has only a few, such as brightness."""
        rows, generators = self._found.open, self._region.generators
        if generators is None or len(generators) > _SPLIT_GENERATORS or not len(rows):
            return

        def part(owner: Tensor, centre: Tensor, half: Tensor) -> Region:
            region = self._region.take(rows[owner])
            scaled = half.T.reshape(*half.T.shape, *[1] * (generators.ndim - 2)) * generators[:, rows[owner]]
            return replace(
                region, centre=replace(region, limits=None).point(None, centre.T), generators=scaled
            )

        def slack(owner: Tensor, centre: Tensor, half: Tensor) -> Tensor:
            return self._slack(rows[owner], part(owner, centre, half), Linear)

        def probe(owner: Tensor, centre: Tensor, half: Tensor) -> list[int]:
            points = part(owner, centre, half).point(None, None)
            self._try(rows[owner], points, self._harm(rows[owner])(points))
            return np.flatnonzero(self._found.violated[rows.numpy()]).tolist()

        ones = torch.ones(len(rows), len(generators), dtype=torch.float64)
        self._record(
            "splitting", rows[bisect(slack, probe, -ones, ones, self._together(Linear), _SPLIT_BOXES, False)]
        )
