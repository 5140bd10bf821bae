"""The directory that is on each public program's PYTHONPATH, so that its `sitecustomize` runs."""
