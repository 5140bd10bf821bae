"""Trains a "plain" `model_fn`: ordinary Estimator code, with its own train op and `input_fn`.

This package adds gradient accumulation, loss scaling, the all-reduce and exact resuming to such
code, which need not be changed. Read `driver.py` first.
"""
