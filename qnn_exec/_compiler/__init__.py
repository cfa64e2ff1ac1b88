"""From graphs or ONNX to a context binary: through the cache, and then `jobs` starts `worker`."""
