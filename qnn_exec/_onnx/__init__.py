"""All the code that knows ONNX's graphs. It loads onnx and onnx-ir, so other packages import it only when needed."""

import importlib.util

for _package in ("onnx", "onnx_ir"):
    if importlib.util.find_spec(_package) is None:
        raise ImportError(f"ONNX files need the {_package} package: `pip install onnx onnx-ir` (the [qnn] extra)")
