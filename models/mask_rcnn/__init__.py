"""Mask R-CNN, as the Estimator version from NVIDIA built it."""
