"""One rule for each ATen operator, written once for all domains and front ends."""

from nnarmor.certify.rules import activations, arithmetic, layers, reductions, shapes
from nnarmor.certify.rules.table import RULES, UnboundedError

__all__ = ["RULES", "UnboundedError", "activations", "arithmetic", "layers", "reductions", "shapes"]
