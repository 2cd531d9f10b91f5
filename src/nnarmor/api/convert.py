"""`nnarmor convert`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Unpack

import onnx_ir as ir

from nnarmor.base.files import PathLike
from nnarmor.base.result import Result
from nnarmor.formats.image_input import dimensions
from nnarmor.formats.models import ModelLike, file_bytes, load_model, save_model
from nnarmor.formats.preprocessing import ReadOptions
from nnarmor.graph import walk
from nnarmor.runtime.session import open_session
from nnarmor.runtime.subject import Subject


@dataclass(frozen=True)
class Converted(Result):
    """A free axis is None in a shape."""

    inputs: dict[str, list[int | None] | None]
    outputs: dict[str, list[int | None] | None]
    opset: int
    bytes: int
    _model: ir.Model = field(repr=False)

    def save(self, path: PathLike) -> None:
        save_model(self._model, path)


def convert(
    model: ModelLike, *, shape: Sequence[int] | None = None, **options: Unpack[ReadOptions]
) -> Converted:
    """Any model that nnarmor reads, as ONNX. It remembers the preprocessing that is given.

    `shape` is that of one image, without the batch axis. Only a `torch.nn.Module` needs it.
    """
    loaded = load_model(model, [tuple(shape)] if shape else [], options.get("weights"))
    open_session(loaded, optimise=False)  # what ONNX Runtime cannot load is not written
    if any(value is not None for name, value in options.items() if name != "weights"):
        Subject(loaded, **options).settings.store(loaded)
    inputs, outputs = (
        {walk.name_of(value): dimensions(value) for value in values}
        for values in (walk.fed_inputs(loaded.graph), loaded.graph.outputs)
    )
    return Converted(inputs, outputs, walk.opset(loaded), file_bytes(loaded), loaded)
