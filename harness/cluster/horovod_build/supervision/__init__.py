"""The part of `horovodrun` that starts and stops processes.

The build copies this package into Horovod as `horovod.runner.supervision`, so it must not import
anything from harness.
"""
