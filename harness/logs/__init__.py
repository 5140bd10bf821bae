"""What a run tells its user: DLLogger records, TensorBoard events, timing and progress."""
