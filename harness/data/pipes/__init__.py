"""Reads SageMaker's Pipe mode, in which the platform streams records through FIFOs."""
