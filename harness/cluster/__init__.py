"""Distributed training: how ranks find each other, communicate, and detect a lost rank.

A rank is one process of a data-parallel job. Rank 0 is the chief.
"""
