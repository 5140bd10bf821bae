"""Mask R-CNN, compatible with NVIDIA's Estimator implementation."""
