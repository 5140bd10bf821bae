"""Pipe mode, in which a platform streams records through FIFOs."""
