"""One file a score. Each is fitted to a profile, and is written twice: in NumPy and as ONNX nodes."""
