"""Converts a graph to ONNX. tf2onnx does the plain ops, and this package the loops and strings."""
