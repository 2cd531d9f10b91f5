"""Loading, naming and saving ONNX models."""

import hashlib
import json
import math
import os
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from nnarmor.base import limits
from nnarmor.base.errors import InputError, one_line
from nnarmor.base.files import PathLike, existing, refuse_placeholder, replacing
from nnarmor.formats import darknet, exports

ModelLike = PathLike | onnx.ModelProto | ir.Model | Any  # or a PyTorch or Keras model

NATIVE_MANIFEST, NATIVE_SOURCE = "native.json", "source.onnx"  # in a native folder
ONE_FILE_BYTES = 2**31 - 2**27  # protobuf stops at 2 GiB; this leaves room for the graph and our checks
_SMALL_TENSOR_BYTES = 1024  # shapes and axes: shape inference must find them in the graph itself


def _refuse_other_formats(path: Path) -> None:
    with path.open("rb") as file:
        head = file.read(16)
    pickled = head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05"
    if head.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            pickled = any(name.endswith(".pkl") for name in archive.namelist())
    if pickled:
        raise InputError(
            f"{path} is a pickled checkpoint, which could run code and is never opened: "
            "save the model with torch.export.save, or pass the module in Python."
        )
    if head.startswith(b"PK"):
        raise InputError(
            f"{path} is a truncated archive, or none of a model: give an ONNX, .pt2 or Keras file."
        )


def is_native(model: ModelLike) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model, NATIVE_MANIFEST).is_file()


def _read(path: Path, shapes: Iterable[tuple[int, ...]], weights: PathLike | None) -> ir.Model:
    if weights is not None or path.suffix.lower() in darknet.SUFFIXES:
        return darknet.read_darknet(path, weights)
    if (path / "saved_model.pb").exists() or path.suffix in (".pb", ".meta", ".index", ".ckpt"):
        raise InputError(f"{path} is a TensorFlow model: convert it with python -m tf2onnx.convert.")
    if is_native(path):
        path = existing(path / NATIVE_SOURCE, "model")
    if path.is_dir():
        raise InputError(
            f"{path} is a folder: give the model's file, or a folder that nnarmor compile wrote."
        )
    refuse_placeholder(path)
    if exports.is_keras_file(path):
        return exports.from_keras(exports.load_keras(path), shapes)
    if exports.is_pt2_file(path):
        return exports.from_torch(exports.load_pt2(path), shapes)
    _refuse_other_formats(path)
    try:
        return ir.load(path.absolute(), format="protobuf")
    except Exception as error:  # protobuf and onnx-ir raise many kinds
        raise InputError(
            f"{path} is truncated or is not an ONNX model ({one_line(error, 100)}): copy or export it again."
        ) from error


def _tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (v.const_value for v in graph.initializers.values() if v.const_value is not None)
        for node in graph:
            yield from (a.value for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR)


def weight_bytes(model: ir.Model) -> int:
    return sum(tensor.nbytes for tensor in _tensors(model) if tensor.dtype != ir.DataType.STRING)


def external_folder(model: ir.Model) -> str | None:
    """Where the weights lie that were too large to load."""
    return next((str(t.base_dir) for t in _tensors(model) if isinstance(t, ir.ExternalTensor)), None)


def _check_tensor(tensor: ir.TensorProtocol) -> None:
    if math.prod(tensor.shape.numpy()) * 4 > limits.TENSOR_BYTES:
        raise InputError(
            f"The tensor {tensor.name!r} declares the shape {tensor.shape}, past the limit of "
            f"{limits.TENSOR_BYTES // 4:,} elements: the file is damaged, so export it again."
        )
    if not isinstance(tensor, ir.ExternalTensor):
        return
    folder = Path(tensor.base_dir).resolve()
    path = (folder / tensor.location).resolve()
    if not path.is_relative_to(folder):
        raise InputError(
            f"The model's weights are in {os.fspath(tensor.location)!r}, outside the model's folder: "
            "save the model with its weights beside it."
        )
    if not path.is_file():
        raise InputError(f"The model's external weights {path} are missing: copy that file beside the model.")
    if path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise InputError(f"The model's external weights {path} are truncated: copy that file again.")


def _load_weights(model: ir.Model) -> None:
    """Bring external weights into memory if they fit in one file, so that we write one file."""
    fits = weight_bytes(model) < ONE_FILE_BYTES

    def loaded(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if isinstance(tensor, ir.ExternalTensor) and (fits or tensor.nbytes <= _SMALL_TENSOR_BYTES):
            return ir.external_data.convert_tensors_from_external([tensor])[0]
        return tensor

    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = loaded(value.const_value)
        for node in graph:
            for name, attr in list(node.attributes.items()):
                if attr.type == ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, loaded(attr.value))


def companions(path: Path) -> list[Path]:
    """The other files that a model is read from."""
    if path.suffix.lower() in darknet.SUFFIXES:
        return [
            twin
            for suffix in darknet.SUFFIXES
            if (twin := darknet.beside(path, suffix)).exists() and twin != path
        ]
    if not path.is_file() or exports.is_keras_file(path) or exports.is_pt2_file(path):
        return []
    tensors = _tensors(ir.load(path, format="protobuf"))
    return sorted(
        {path.parent / tensor.location for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
    )


def model_name(source: ModelLike) -> str:
    return Path(source).name if isinstance(source, str | os.PathLike) else "model"


def load_model(
    source: ModelLike, shapes: Iterable[tuple[int, ...]] = (), weights: PathLike | None = None
) -> ir.Model:
    """A private copy of the model as ONNX, with its functions inlined and its nodes in order.

    A model that declares no input is tried on each of the `shapes` of one image. `weights` are Darknet's.
    """
    if isinstance(source, onnx.ModelProto):
        model, label = ir.serde.deserialize_model(source), "The model"
    elif isinstance(source, ir.Model):
        model, label = source.clone(), "The model"
    elif isinstance(source, str | os.PathLike):
        model, label = _read(existing(source, "model"), shapes, weights), os.fspath(source)
    elif exports.is_keras(source):
        model, label = exports.from_keras(source, shapes), "The model"
    elif exports.is_torch(source):
        model, label = exports.from_torch(source, shapes), "The model"
    else:
        raise InputError(
            f"A {type(source).__name__} is not a model: give a path, a PyTorch module or a Keras model."
        )
    if not (len(model.graph) and model.graph.outputs and model.opset_imports):
        raise InputError(f"{label} is truncated or is not an ONNX model: copy or export it again.")
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    if model.opset_imports.get("", 0) < 7:
        raise InputError(f"{label} uses an opset before 7: upgrade it with onnx.version_converter.")
    try:
        for tensor in _tensors(model):
            _check_tensor(tensor)
        _load_weights(model)
        if model.functions:
            InlinePass()(model)
        model.graph.sort()
    except InputError:
        raise
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{label} is damaged ({one_line(error)}): export it again.") from error
    return model


def serialize(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()


def file_bytes(model: ir.Model) -> int:
    """The size of the model on disk, external weights included."""
    outside = sum(t.nbytes for t in _tensors(model) if isinstance(t, ir.ExternalTensor))
    return ir.to_proto(model).ByteSize() + outside


def fingerprint(model: ir.Model) -> str:
    """A hash of what the model computes: its nodes and weights, and not its metadata."""
    digest = hashlib.sha256()
    for node in model.graph.all_nodes():
        wiring = [value.name if value else None for value in (*node.inputs, *node.outputs)]
        settings = {
            name: attr.value
            for name, attr in node.attributes.items()
            if attr.type not in (ir.AttributeType.TENSOR, ir.AttributeType.GRAPH)
        }
        digest.update(json.dumps([node.op_type, wiring, settings], sort_keys=True, default=str).encode())
    for tensor in _tensors(model):
        if tensor.dtype != ir.DataType.STRING:
            digest.update(tensor.tobytes())
    return digest.hexdigest()


def save_model(model: ir.Model, path: PathLike) -> None:
    """Write one file; past 2 GB, also a weights file beside it.

    The weights file is named after its content, so a model that is being replaced never points
    at half of another's weights.
    """
    with replacing(path) as temporary:
        if external_folder(model) is None and weight_bytes(model) < 2**31 - 2**24:
            temporary.write_bytes(serialize(model))
        else:
            weights = f"{Path(path).name}.{fingerprint(model)[:12]}.data"
            ir.save(model, temporary, "protobuf", weights, size_threshold_bytes=_SMALL_TENSOR_BYTES + 1)
