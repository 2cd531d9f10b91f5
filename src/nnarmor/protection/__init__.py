"""What each diagnostic costs and catches, choosing among them, live checks in ONNX, and the final campaign."""
