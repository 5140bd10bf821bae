"""The directory that `harness.legacy` puts on PYTHONPATH. It must hold nothing else."""
