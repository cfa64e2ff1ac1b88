"""From graphs or ONNX to a context binary: `binaries` asks `cache`, then starts `worker` through `jobs`."""
