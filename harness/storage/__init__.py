"""Reads and writes files safely, on local disks and in object stores (S3 and GCS).

Programs only ever see local paths. For a URL, this package downloads, streams or uploads the
objects behind the local path.
"""
