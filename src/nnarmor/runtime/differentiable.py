"""A classifier as a differentiable function of its pixels."""

import numpy as np
import torch
from torch import Tensor

from nnarmor.formats.images import Feed
from nnarmor.graph import walk
from nnarmor.runtime.subject import Subject
from nnarmor.runtime.torch_module import TorchModel
from nnarmor.runtime.torch_ops.table import to_tensor


class Differentiable:
    """Pixels (N, C, H, W) from 0 to 1 in, logits (N, classes) out, with the preprocessing in between."""

    def __init__(self, subject: Subject) -> None:
        self._subject, self._classifier = subject, subject.need_classifier("A gradient attack")
        self._module = TorchModel(subject.model, [self._classifier.logits], widen=True)
        self._gain, self._offset = to_tensor(subject.pixels.gain), to_tensor(subject.pixels.offset)
        inputs = walk.fed_inputs(subject.model.graph)
        self._per_image = [subject.is_per_image(value) for value in inputs]

    def _run(self, *inputs: Tensor) -> Tensor:
        return self._module(*inputs)[0].reshape(-1, self._classifier.width)

    def logits(self, pixels: Tensor, feed: Feed) -> Tensor:
        """`feed` gives the model's other inputs."""
        image, batch, count = self._subject.image, self._subject.batch, len(pixels)
        x = image.from_planes(pixels * self._gain + self._offset)
        inputs = [x if name == image.name else _widened(feed[name]) for name in self._module.inputs]
        if batch is None:
            z = self._run(*inputs)
        else:  # the batch size is written into the graph, so map the model over batches of that size
            rows = torch.arange(-(-count // batch) * batch).clamp(max=count - 1).reshape(-1, batch)
            stacked = [
                value[rows] if own else value for value, own in zip(inputs, self._per_image, strict=True)
            ]
            axes = tuple(0 if own else None for own in self._per_image)
            z = torch.vmap(self._run, axes)(*stacked).flatten(0, 1)[:count]
        return torch.cat([torch.zeros_like(z), z], 1) if self._classifier.width == 1 else z

    def gradient(self, pixels: np.ndarray, labels: np.ndarray, feed: Feed) -> tuple[np.ndarray, np.ndarray]:
        """The logits, and the gradient of each image's cross-entropy, up to a positive factor.

        The cross-entropy is softplus(m), with m the log-odds against the label, so the gradient of m
        points the same way. It does not round to zero on a confident model, which would pass for robust.
        """
        x = to_tensor(pixels).requires_grad_()
        z = self.logits(x, feed)
        own = torch.nn.functional.one_hot(to_tensor(labels), z.shape[1]).bool()
        odds = z.masked_fill(own, -torch.inf).logsumexp(1) - z[own]
        if not odds.requires_grad:  # the model rounds its input to whole numbers
            return z.numpy(), np.zeros_like(pixels)
        [gradient] = torch.autograd.grad(odds.sum(), x)
        return z.detach().numpy(), np.nan_to_num(gradient.numpy())


def _widened(array: np.ndarray) -> Tensor:
    return to_tensor(array.astype(np.float32) if array.dtype.kind == "f" else array)
