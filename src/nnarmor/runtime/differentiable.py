"""A classifier as a differentiable function of its pixels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

from nnarmor.formats.images import Feed
from nnarmor.graph import walk
from nnarmor.runtime.subject import Subject
from nnarmor.runtime.torch_module import TorchModel
from nnarmor.runtime.torch_ops.table import to_tensor


class Differentiable:
    """Pixels (N, C, H, W) from 0 to 1 in, logits (N, classes) out, with the preprocessing in between.

    `checks` are the names from a sanitizer's `check_values`.
    """

    def __init__(self, subject: Subject, checks: Sequence[str] = ()) -> None:
        self._subject, self._classifier = subject, subject.need_classifier("A gradient attack")
        self._module = TorchModel(subject.model, [self._classifier.logits, *checks], widen=True)
        self._gain, self._offset = to_tensor(subject.pixels.gain), to_tensor(subject.pixels.offset)
        inputs = walk.fed_inputs(subject.model.graph)
        self._per_image = [subject.is_per_image(value) for value in inputs]

    def _run(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        z, *checks = self._module(*inputs)
        return z.reshape(-1, self._classifier.width), *checks

    def _outputs(self, pixels: Tensor, feed: Feed) -> tuple[Tensor, ...]:
        """`feed` gives the model's other inputs."""
        image, batch, count = self._subject.image, self._subject.batch, len(pixels)
        x = image.from_planes(pixels * self._gain + self._offset)
        inputs = [x if name == image.name else _widened(feed[name]) for name in self._module.inputs]
        if batch is None:
            z, *checks = self._run(*inputs)
        else:  # the batch size is written into the graph, so map the model over batches of that size
            rows = torch.arange(-(-count // batch) * batch).clamp(max=count - 1).reshape(-1, batch)
            stacked = [
                value[rows] if own else value for value, own in zip(inputs, self._per_image, strict=True)
            ]
            axes = tuple(0 if own else None for own in self._per_image)
            z, *checks = (y.flatten(0, 1)[:count] for y in torch.vmap(self._run, axes)(*stacked))
        return torch.cat([torch.zeros_like(z), z], 1) if self._classifier.width == 1 else z, *checks

    def gradient(
        self, pixels: np.ndarray, labels: np.ndarray, feed: Feed, temperature: float = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """The logits, and the gradient of each image's cross-entropy, up to a positive factor.

        The cross-entropy is softplus(m), with m the log-odds against the label, so the gradient of m
        points the same way. It does not round to zero on a confident model, which would pass for robust.
        """
        x = to_tensor(pixels).requires_grad_()
        z = self._outputs(x, feed)[0]
        own, others = _parted(z / temperature, labels)
        return z.detach().numpy(), _gradient(others.logsumexp(1) - own, x)

    def evasion(
        self, pixels: np.ndarray, labels: np.ndarray, feed: Feed, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each label's lead, the sanitizer's score, and the gradient of the adaptive attack's loss."""
        x = to_tensor(pixels).requires_grad_()
        z, checks, *forward = self._outputs(x, feed)
        own, others = _parted(z, labels)
        lead, alarm = own - others.amax(1), softplus(4 * (checks - 0.5)).sum(1)
        if forward:  # its count of neurons has no gradient, so each counts by a smooth step
            neurons, high, low = forward
            outside = torch.maximum(neurons - high, low - neurons) / (high - low)
            alarm = alarm + (checks.amax(1) > 0.5) * 4 * softplus(10 * outside).sum(1).add(1).log()
        loss = softplus(lead + 1) + to_tensor(weights) * alarm
        return lead.detach().numpy(), checks.amax(1).detach().numpy(), _gradient(loss, x)


def _parted(z: Tensor, labels: np.ndarray) -> tuple[Tensor, Tensor]:
    own = one_hot(to_tensor(labels), z.shape[1]).bool()
    return z[own], z.masked_fill(own, -torch.inf)


def _gradient(losses: Tensor, x: Tensor) -> np.ndarray:
    if not losses.requires_grad:  # the model rounds its input to whole numbers
        return np.zeros(x.shape, np.float32)
    return np.nan_to_num(torch.autograd.grad(losses.sum(), x)[0].numpy())


def _widened(array: np.ndarray) -> Tensor:
    return to_tensor(array.astype(np.float32) if array.dtype.kind == "f" else array)
