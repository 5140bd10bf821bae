"""Runs a program on TensorFlow 1.15 for its checkpoint, with its random ops as they are.

keeper.py DIRECTORY stop|finish SCRIPT|-m MODULE [ARGS]

It notes the prefix of each save, and stores each graph that the program restores into, since
those are the ones that it evaluates and predicts with.
"""

from __future__ import annotations

import glob
import os
import sys
from typing import Any

import hosting  # type: ignore[import-not-found]
import tensorflow as tf


def watch(directory: str, stops: bool) -> None:
    """Patches `Saver` to record each save and each restored graph in `directory`.

    With `stops`, the process exits after its first save.
    """
    save, restore = tf.train.Saver.save, tf.train.Saver.restore

    def saving(*arguments: Any, **options: Any) -> Any:
        prefix = save(*arguments, **options)
        if not prefix:  # A Saver of no variables.
            return prefix
        with open(os.path.join(directory, "kept.txt"), "a") as file:
            print(os.path.join(os.getcwd(), prefix), file=file)
        if stops:
            os._exit(0)
        return prefix

    def restoring(saver: Any, sess: Any, save_path: str) -> None:
        restore(saver, sess, save_path)
        number = len(glob.glob(os.path.join(directory, "restored-*.meta")))
        with sess.graph.as_default():
            saver.export_meta_graph(os.path.join(directory, f"restored-{number}.meta"))

    tf.train.Saver.save, tf.train.Saver.restore = saving, restoring


if __name__ == "__main__":
    watch(sys.argv[1], stops=sys.argv[2] == "stop")
    hosting.run_program(sys.argv[3:])
