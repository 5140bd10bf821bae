"""Builds Horovod from source, for `python -m harness.install_horovod`."""
