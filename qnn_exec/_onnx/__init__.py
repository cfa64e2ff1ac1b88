"""Everything that reads, writes or rewrites ONNX graphs."""
