"""Finding every value's shape by running the model, since shape inference gives up on many exports."""

import contextlib

import onnx_ir as ir

from nnarmor.base.errors import InputError
from nnarmor.formats.images import Feed
from nnarmor.graph import walk
from nnarmor.graph.builder import Builder
from nnarmor.graph.facts import Fact, Facts
from nnarmor.runtime.session import Session


def _is_tensor(node: ir.Node, value: ir.Value) -> bool:
    if value.type is not None:
        return isinstance(value.type, ir.TensorType)
    makes_sequence = "Sequence" in node.op_type and node.op_type not in ("SequenceAt", "ConcatFromSequence")
    passes_any = node.op_type in ("If", "Loop", "Identity") and any(
        "Sequence" in other.op_type for other in (node.graph.all_nodes() if node.graph else ())
    )
    return not (makes_sequence or passes_any or node.op_type in ("ZipMap", "Optional"))


def probe(model: ir.Model, feeds: dict[int, Feed]) -> tuple[Facts, int | None]:
    """The facts, and the batch size if only one works. `feeds` holds inputs for the sizes to try.

    Given 1, 2 and 3, a model that fails on the larger two has a batch of 1 written inside it.
    """
    model = model.clone()
    graph, b = model.graph, Builder(model, "probe")
    values = [*walk.fed_inputs(graph)]
    values += [v for node in graph for v in node.outputs if v.name and _is_tensor(node, v)]
    values = [value for value in values if value.uses() or value.is_graph_output()]
    probes = {
        walk.name_of(value): (b.op("Shape", value), b.slice(b.reshape(value, [-1]), [0], [1], [0]))
        for value in values
    }
    graph.outputs.extend(value for pair in probes.values() for value in pair)
    session = Session(model, optimise=False)
    batch, *larger = sorted(feeds)
    runs = []
    if larger:
        try:
            runs, batch = [session.run(feeds[size]) for size in larger], larger[0]
        except InputError:
            larger = []
    runs = runs or [session.run(feeds[batch])]
    alone = runs[0]
    if larger:
        with contextlib.suppress(InputError):
            alone = session.run(feeds[min(feeds)])
    facts = {}
    for name, (shape_probe, sample) in probes.items():
        shape, other = (tuple(run[walk.name_of(shape_probe)].tolist()) for run in (runs[0], runs[-1]))
        if larger:
            axes = [i for i, (n, m) in enumerate(zip(shape, other, strict=False)) if n != m]
        else:
            axes = [i for i, n in enumerate(shape) if n == batch and (i == 0 or batch > 1)]
        squeezed = bool(axes) and len(alone[walk.name_of(shape_probe)]) < len(shape)
        dtype = runs[0][walk.name_of(sample)].dtype
        facts[name] = Fact(dtype, shape, batch, axes[0] if axes else None, squeezed)
    for name, value in graph.initializers.items():
        if (tensor := value.const_value) is not None:
            facts[name] = Fact(tensor.dtype.numpy(), tuple(tensor.shape.numpy()), batch, None)
    return facts, None if larger else batch
