"""Quantization after training: calibration, narrow weights and quantized activations."""
