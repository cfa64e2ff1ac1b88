"""Ways in for those who come from torch or onnxruntime. Both are built on `compile_onnx`."""
