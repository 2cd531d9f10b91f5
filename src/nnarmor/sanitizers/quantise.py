"""The int8 pass: ONNX Runtime's static quantisation, in QDQ form."""

import contextlib
import logging
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import LiftConstantsToInitializersPass, RemoveInitializersFromInputsPass

from nnarmor.base.errors import InputError, one_line
from nnarmor.formats.images import Feed, Images
from nnarmor.formats.models import external_folder, load_model
from nnarmor.graph import walk
from nnarmor.runtime.subject import Subject

_IMAGES = 512
_OPSET = 13  # the first with a scale for each channel
_OPERATORS = ["Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Relu", "Clip", "LeakyRelu", "Concat"]
_OPERATORS += [
    "MaxPool",
    "AveragePool",
    "GlobalAveragePool",
    "Pad",
    "Slice",
    "Reshape",
    "Transpose",
    "Resize",
]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The quantiser gives advice through the root logger and on standard output."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        logging.disable(before)


def _prepared(model: ir.Model) -> onnx.ModelProto:
    model = model.clone()
    model.ir_version = max(model.ir_version, 7)
    RemoveInitializersFromInputsPass()(model)
    LiftConstantsToInitializersPass(size_limit=2)(model)
    proto = ir.to_proto(model)
    return proto if walk.opset(model) >= _OPSET else onnx.version_converter.convert_version(proto, _OPSET)


def check_quantisable(subject: Subject) -> None:
    if any("Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in subject.model.graph):
        raise InputError("The model is already quantised: drop --int8.")
    if any(subject.facts[layer.output].dtype != np.float32 for layer in subject.layers):
        raise InputError("--int8 needs a float32 model: export one, or drop --int8.")
    if external_folder(subject.model):
        raise InputError("--int8 takes models under 2 GB: quantise this one first, and harden the result.")


def quantise(subject: Subject, images: Images, rows: np.ndarray, seed: int) -> ir.Model:
    """The activations' ranges come from a sample of the given rows."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Feed | None:
            return next(stream, None)

    rows, plain = np.sort(np.random.default_rng(seed).permutation(rows)[:_IMAGES]), subject.session()
    batches = images.batches(rows, "Quantising on")
    pieces = (piece for batch in batches for piece in plain.pieces(batch.feed, subject.batch or 4))
    stream = (piece for piece in pieces if np.isfinite(piece[subject.image.name]).all())
    with tempfile.TemporaryDirectory() as folder, _quiet():
        source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        try:
            onnx.save(_prepared(subject.model), source)
            quantization.quantize_static(
                source,
                target,
                Reader(),
                op_types_to_quantize=_OPERATORS,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )
        except InputError:
            raise
        except Exception as error:  # the converter and the quantiser raise many kinds
            raise InputError(
                f"ONNX Runtime cannot quantise the model ({one_line(error)}): drop --int8."
            ) from error
        model = load_model(target)
    walk.keep_only(model.graph, model.graph.outputs)
    return model


@dataclass(frozen=True)
class Int8Loss:
    """What quantising cost on held-out images. The accuracies need labels."""

    images: int
    answers_changed: float
    float_accuracy: float | None
    accuracy: float | None
    accuracy_lost: float | None


def measure_loss(original: Subject, quantised: Subject, images: Images, rows: np.ndarray) -> Int8Loss | None:
    if not (original.classifier and quantised.classifier):
        return None
    readers = [
        (s.classifier, s.session([s.classifier.logits])) for s in (original, quantised) if s.classifier
    ]
    parts = [
        [batch.rows, *(classifier.answers(session.run(batch.feed)) for classifier, session in readers)]
        for batch in images.batches(rows, "Comparing int8 on")
    ]
    read, before, after = np.concatenate([np.zeros((3, 0), np.int64), *parts], 1)
    changed, labels = float((before != after).sum() / max(len(read), 1)), images.labels
    if labels is None or not (known := labels[read] >= 0).any():
        return Int8Loss(len(read), changed, None, None, None)
    first, second = (float((answers == labels[read])[known].mean()) for answers in (before, after))
    return Int8Loss(len(read), changed, first, second, first - second)
