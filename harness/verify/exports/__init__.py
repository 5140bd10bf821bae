"""Compares two models, in any formats, by running both on the same inputs."""
