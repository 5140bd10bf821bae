"""Measures speed, memory and numerical agreement, mostly as ratios to a peer such as PyTorch.

`python -m benchmarks` is the only command.

    __main__.py     The runner: it parses the flags, and prints and saves the results.
    sections/       The measurements. Each section is a function that returns `Figure`s.
    contestants/    Child processes that are timed, and that run in this interpreter.
    peers/          Programs for other environments: TensorFlow 1.15, PyTorch and JAX.
    tf1_programs/   The public TF1 programs, and how each is fetched, run and frozen.
    gpu/            Stores a GPU training step as StableHLO, on a machine without a GPU.

The other modules are shared by the sections. The runner, `bench`, `figures` and `processes` need
only the standard library, so that the GPU sections run on a host without TensorFlow.
"""
