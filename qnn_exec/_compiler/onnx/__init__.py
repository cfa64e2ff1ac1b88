"""From an ONNX model to an EPContext model with the same interface. Only `job` runs outside the worker."""
