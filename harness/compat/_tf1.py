"""Temporary: delete this once the tests import `harness.legacy.tf1.api` instead."""

import importlib

restore_estimator = importlib.import_module("harness.legacy.tf1.api").restore_estimator
