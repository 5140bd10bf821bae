"""Converts a graph to ONNX. tf2onnx converts ordinary ops, and this package loops and strings."""
