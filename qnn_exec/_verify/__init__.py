"""Checks a compiled model against onnxruntime's CPU provider, and finds the nodes that are wrong."""
