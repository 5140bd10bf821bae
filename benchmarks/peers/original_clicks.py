"""Trains a click model under a plain Estimator, as a contestant. For TensorFlow 1.15.

python original_clicks.py MODEL_DIR (ROWS | CSV)
"""

import importlib
import sys
from pathlib import Path

import tensorflow as tf
from original_bert import Pacer  # type: ignore[import-not-found]  # It lies beside this script.


def main(model_dir: str, what: str) -> None:
    """Trains `click_model` if `what` is a number of rows, or else wide-and-deep on that CSV."""
    if what.isdecimal():
        code = importlib.import_module("click_model")
        model = tf.estimator.Estimator(code.model_fn, model_dir, params={"rows": int(what)})
        model.train(code.input_fn, hooks=[Pacer()])
        return
    sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
    code = importlib.import_module("wide_and_deep")
    code.FLAGS(["", f"--train_csv={what}"])
    tf.estimator.Estimator(code.model.model_fn, model_dir).train(code.train_input, hooks=[Pacer()])


if __name__ == "__main__":
    main(*sys.argv[1:])
