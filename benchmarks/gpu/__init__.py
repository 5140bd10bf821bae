"""Times the compiled GPU step beside PyTorch, on a host that needs no TensorFlow."""
