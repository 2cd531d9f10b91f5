"""What diagnostics cost and catch, choosing among them, live checks in ONNX, and the final campaign."""
