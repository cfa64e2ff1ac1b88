"""ONNX's numbers for element types, for callers that hold no graph."""

from typing import Any

import numpy as np
import onnx_ir as ir


def numpy_dtype(element_type: int) -> np.dtype[Any]:
    return ir.DataType(element_type).numpy()
