"""Times a training program on synthetic data under several settings, to find the fastest.

Each combination of settings is a trial, and all trials together are a sweep.
"""
