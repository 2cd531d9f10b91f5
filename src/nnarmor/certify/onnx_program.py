"""An ONNX model as a `Program`, and which of its constants are weights."""

from collections.abc import Callable, Sequence

import onnx_ir as ir
import torch
from torch import Tensor

from nnarmor.base.errors import InputError
from nnarmor.certify.capture import capture
from nnarmor.certify.program import Program
from nnarmor.graph import walk
from nnarmor.runtime.torch_module import TorchModel
from nnarmor.runtime.torch_ops import OPERATORS

# The converter runs these, but no rule bounds them.
_NO_RULE = {"ArgMax", "ArgMin", "TopK", "Mod", "ReduceProd", "Sin", "Cos", "Xor", "QuantizeLinear"}
_NO_RULE |= {"Range", "ConstantOfShape", "Hardmax"}
# The converter reads all inputs of these but the first as plain numbers, which a trace would freeze.
_STEERED = {
    "Reshape",
    "Slice",
    "Pad",
    "Expand",
    "Tile",
    "Resize",
    "Upsample",
    "Split",
    "Squeeze",
    "Unsqueeze",
}
_STEERED |= {"Dropout", *(name for name in OPERATORS if name.startswith("Reduce"))}

_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_LEARNED = _LAYERS | {"PRelu", "LayerNormalization", "GroupNormalization", "InstanceNormalization"}


def require_boundable(model: ir.Model, outputs: Sequence[str]) -> None:
    values = walk.values_by_name(model.graph)
    nodes = walk.upstream(model.graph, [values[name] for name in outputs])
    live, missing = walk.downstream(nodes, walk.fed_inputs(model.graph)), set()
    for node in nodes:
        name = walk.operator(node)
        if name not in (*OPERATORS, "Constant") or (name in _NO_RULE and live.intersection(node.inputs)):
            missing.add(name)
        elif name in _STEERED and live.intersection(node.inputs[1:]):
            missing.add(f"{name} (steered by the input)")
    if missing:
        raise InputError(
            f"Bounds cannot pass through these operators: {', '.join(sorted(missing))}. "
            "Use a float export of the model without them."
        )


def _stored(graph: ir.Graph, value: ir.Value | None) -> list[ir.Value]:
    """The float initializers and constants that a fixed value is made from."""
    if value is None:
        return []
    nodes = walk.upstream(graph, [value])
    found = [value, *(v for node in nodes for v in node.inputs if v)]
    tensors = {v: ir.convenience.get_const_tensor(v) for v in found}
    return [v for v, tensor in tensors.items() if tensor is not None and tensor.dtype.is_floating_point()]


def find_weights(graph: ir.Graph) -> tuple[list[str], list[str]]:
    """The constants to train, and the outputs of the BatchNorms whose statistics can follow them.

    Scalars, and whatever lies before the first layer, belong to the design or the preprocessing.
    """
    live = walk.downstream(graph, walk.fed_inputs(graph))
    layers = [node for node in graph if node.op_type in _LAYERS and node.outputs[0] in live]
    behind = walk.downstream(graph, [node.outputs[0] for node in layers])
    weights, frozen, norms = dict[ir.Value, None](), set[ir.Value](), []
    for node in graph:
        fixed = [value for value in node.inputs if value not in live]
        if node.outputs[0] not in live:
            continue
        if node.op_type == "BatchNormalization":
            statistics = [walk.operand(node, 3), walk.operand(node, 4)]
            frozen.update(v for value in statistics for v in _stored(graph, value))
            if all(_stored(graph, value) == [value] and len(value.uses()) == 1 for value in statistics):
                norms.append(walk.name_of(node.outputs[0]))
        elif node.op_type not in _LEARNED and not (
            node.op_type in ("Add", "Mul") and node.outputs[0] in behind
        ):
            frozen.update(v for value in fixed for v in _stored(graph, value))
            continue
        after_layer = node.op_type == "Add" and any(v and v.producer() in layers for v in node.inputs)
        for value in (v for one in fixed for v in _stored(graph, one)):
            tensor = ir.convenience.get_const_tensor(value)
            own = value in node.inputs and (node.op_type not in ("Add", "Mul") or after_layer)
            if tensor is not None and (tensor.size > 1 or own):
                weights[value] = None
    return [walk.name_of(value) for value in weights if value not in frozen], norms


def one_image(module: TorchModel, batch: int, per_image: Sequence[bool]) -> Callable[..., Sequence[Tensor]]:
    """The model on one image, whatever batch size is written into it. Every input has an axis of images."""

    def call(*inputs: Tensor) -> Sequence[Tensor]:
        pairs = zip(inputs, per_image, strict=True)
        given = [(x if batch == 1 else x.expand(batch, *x.shape[1:])) if own else x[0] for x, own in pairs]
        return [y if batch == 1 else y.reshape(batch, -1)[:1] for y in module(*given)]

    return call


def flat_program(model: ir.Model, shapes: Sequence[Sequence[int]]) -> Program:
    """From all input elements in one row to all output elements in one row, as VNN-LIB numbers them."""
    module, sizes = TorchModel(model, widen=True), [torch.Size(shape).numel() for shape in shapes]

    def call(x: Tensor) -> list[Tensor]:
        parts = [x] if len(sizes) == 1 else x.split(sizes)
        outputs = [y.reshape(-1) for y in module(*(p.reshape(s) for p, s in zip(parts, shapes, strict=True)))]
        return outputs if len(outputs) == 1 else [torch.cat(outputs)]

    return capture(call, [torch.zeros(sum(sizes))], real=True)


def write_weights(model: ir.Model, module: TorchModel, names: Sequence[str]) -> None:
    """Put the module's tensors back under their names, in their own types."""
    values = walk.values_by_name(model.graph)
    for name in names:
        value, old = values[name], ir.convenience.get_const_tensor(values[name])
        assert old is not None
        new = ir.tensor(module.weight(name).detach().cpu().numpy().astype(old.dtype.numpy()), name=name)
        if node := value.producer():
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", new)
        else:
            value.const_value = new
