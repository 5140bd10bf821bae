"""This machine and this process: cores, GPUs, memory, and the rank that its launcher gave it."""
