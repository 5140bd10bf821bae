"""Writes a run's DLLogger records, TensorBoard events, timings and progress bars."""
