"""One rule for each ONNX operator. Importing this fills the table."""

from nnarmor.native.operators import elementwise, layers, movement, pooling, reductions

__all__ = ["elementwise", "layers", "movement", "pooling", "reductions"]
