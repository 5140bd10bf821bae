"""Compares `harness.train` with its plain Estimator, and a BERT program with its original."""
