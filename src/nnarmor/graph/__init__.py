"""What every pass over an ONNX graph shares: walking, layers, building nodes, gradients."""

# Loading the built-in gradient rules first lets a user's rule replace one.
from nnarmor.graph import gradient_layers, gradient_rules

__all__ = ["gradient_layers", "gradient_rules"]
