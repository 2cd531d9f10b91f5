"""Every rule, against ONNX's own node tests. The cases are compiled together, as one program."""

import ctypes
import subprocess

import nets
import numpy as np
import onnx
import onnx_ir as ir

from nnarmor import InputError
from nnarmor.kernels import toolchain
from nnarmor.native import folder
from nnarmor.native.emit import Roles, Sources, translate
from nnarmor.native.program import RULES
from nnarmor.runtime.freeze import freeze

# What the native target refuses by name, and where ONNX Runtime departs from ONNX's expected values.
REFUSED = ("float16", "FLOAT16", "training", "with_argmax", "tf_crop", "blocked", "mask")
LEFT_OUT = (*REFUSED, "empty_set", "downsample_scales_linear_align", "downsample_scales_cubic_align")
LEFT_OUT += ("averagepool_1d_dilations_same", "dilations_large_count_include_pad_is_1_ceil_mode_is_True")


def prepared(case):
    """Inputs that steer an operator become constants, and so do weights in every second case."""
    model, [(inputs, expected)] = onnx.ModelProto(), case.data_sets
    model.CopyFrom(case.model)
    model.ir_version, model.opset_import[0].version = 10, min(23, max(7, model.opset_import[0].version))
    node = model.graph.node[0]
    feed = {v.name: nets.as_array(x) for v, x in zip(model.graph.input, inputs, strict=True)}
    weights = node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and len(case.name) % 2
    for name in filter(None, node.input[1 if weights else RULES[node.op_type][1] :]):
        model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))
    node.name = "layer"
    return ir.from_proto(model), feed, [nets.as_array(y) for y in expected]


def test_node_tests(node_cases, tmp_path):
    code, runs, skipped, untested = [], [], [], []
    for operator in RULES:
        before = len(runs)
        for case in (
            case for case in node_cases[operator] if not any(word in case.name for word in LEFT_OUT)
        ):
            model, feed, expected = prepared(case)
            try:
                frozen = freeze(model, feed, 1)
            except InputError:  # ONNX Runtime lacks this type, so no command gets this far
                skipped.append(case.name)
                continue
            sources, n = Sources(translate(frozen, {"layer": "layer"}), Roles(), None, []), len(runs)
            text = sources.graph()
            for name in (
                "INPUTS",
                "OUTPUTS",
                "PRODUCT",
                "TEST_INPUTS",
                "result",
                "run_steps",
                *sources.program.functions.values(),
            ):
                text = (
                    text.replace(f" {name}[]", f" c{n}_{name}[]")
                    .replace(f" {name}(", f" c{n}_{name}(")
                    .replace(f"*{name}(", f"*c{n}_{name}(")
                )
            code += [line for line in text.split("\n") if not line.startswith("#define")]
            code.append(f"CASE({n})")
            runs.append((case.name, sources, list(feed.values()), expected))
        untested += [operator] * (len(runs) == before)
    (tmp_path / "cases.h").write_text("\n".join(code))
    (tmp_path / "model.h").write_text((folder._TEMPLATES / "model.h").read_text().replace("@CONSTANTS@", ""))
    kernels = [toolchain.SOURCES / name for name in toolchain.KERNEL_FILES]
    includes = [f"-I{path}" for path in (tmp_path, folder._TEMPLATES, toolchain.SOURCES)]
    command = [
        "cc",
        "-O0",
        "-shared",
        *toolchain.FLAGS,
        *includes,
        __file__.replace("test_operators.py", "cases.c"),
    ]
    subprocess.run([*command, *kernels, "-lm", "-o", tmp_path / "cases.so"], check=True)
    library, failures = ctypes.CDLL(str(tmp_path / "cases.so")), []
    for n, (name, sources, inputs, expected) in enumerate(runs):
        inputs = [np.array(x, order="C") for x in inputs]
        found = [np.empty_like(y, order="C") for y in expected]
        arrays = [sources.weights(), np.zeros(sources.arena_bytes, np.uint8), *inputs, *found]
        getattr(library, f"case_{n}")(
            (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        )
        failures += [
            name
            for got, want in zip(found, expected, strict=True)
            if not np.allclose(got, want, 1e-3, 1e-5, True)
        ]
    assert not failures + untested
    assert len(runs) > 500 > 10 * len(skipped), skipped
