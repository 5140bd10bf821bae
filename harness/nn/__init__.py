"""Building blocks that any model may use: fused kernels, dropout, packing and metrics."""
