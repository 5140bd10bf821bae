"""Describes this machine and process: its cores, GPUs and memory, and its rank in a job."""
