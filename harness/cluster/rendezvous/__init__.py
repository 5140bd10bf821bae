"""Lets ranks that were not launched by horovodrun find each other, for Horovod's Gloo backend.

One rank runs a small HTTP server, with which all ranks register. No MPI is needed.
"""
