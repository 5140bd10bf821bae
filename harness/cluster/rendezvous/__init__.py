"""Joins ranks that horovodrun did not start through Horovod's Gloo, which needs no MPI."""
