"""Post-training quantization: calibration, int8 and float16 weights, and int8 activations."""
