"""`learn.datasets.base`: small tables and downloads."""

import csv
import os
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.compat import tf
from harness.storage import atomic


class Dataset(NamedTuple):
    """Features and labels."""

    data: Any
    target: Any


class Datasets(NamedTuple):
    """The three splits."""

    train: Any
    validation: Any
    test: Any


def _table(
    filename: str, skipped: int, target_dtype: Any, features_dtype: Any, column: int
) -> Dataset:
    with tf.gfile.Open(filename) as file:
        rows = [row for row in csv.reader(file) if row][skipped:]
    targets = [row.pop(column) for row in rows]
    return Dataset(np.array(rows, features_dtype), np.array(targets, target_dtype))


def load_csv_with_header(
    filename: str, target_dtype: Any, features_dtype: Any, target_column: int = -1
) -> Dataset:
    return _table(filename, 1, target_dtype, features_dtype, target_column)


def load_csv_without_header(
    filename: str, target_dtype: Any, features_dtype: Any, target_column: int = -1
) -> Dataset:
    return _table(filename, 0, target_dtype, features_dtype, target_column)


def maybe_download(filename: str, work_directory: str, source_url: str) -> str:
    path = os.path.join(work_directory, filename)
    if not tf.gfile.Exists(path):
        os.makedirs(work_directory or ".", exist_ok=True)
        try:
            with atomic.replacing(Path(path)) as scratch:
                urllib.request.urlretrieve(source_url, scratch)
        except OSError as error:
            raise OSError(f"Cannot fetch {source_url} ({error}). Save it as {path}.") from None
    return path
