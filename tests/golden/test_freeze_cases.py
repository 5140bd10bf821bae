"""Checkpoints that TensorFlow 1.15 saved, with what it computed from them."""

import numpy as np
import pytest

from tests.support.exports import freeze, predict_with

CASES = {
    "fixed_loop": "m --output_node_names=out",
    "id_table": ". --output_node_names=probs",
    "keras_rnn_loop": ". --output_node_names=out/BiasAdd",
    "old_placeholder": ". --output_node_names=probs",
    "rnn_dropout": ". --output_node_names=probs --constants=keep_prob=1",
    "rnn_tflite": ". --output_node_names=logits --format=tflite",
    "string_input": "m --output_node_names=out",
    "v1_directory": ". --output_node_names=probs",
    "v1_sharded": "model.ckpt --output_node_names=probs",
}


@pytest.mark.parametrize("name", CASES)
def test_the_export_gives_those_values(shared, tmp_path, name):
    folder, (given, *flags) = shared / "cases/inputs" / name, CASES[name].split()
    freeze(folder / given, tmp_path / "model", *flags).ok()
    predict_with(
        tmp_path / "model", folder / "inputs.npz", "--output_file", tmp_path / "y.npz"
    ).ok()
    (found,) = np.load(tmp_path / "y.npz").values()
    np.testing.assert_allclose(
        found, np.load(folder / "expected.npy"), atol=1e-4, rtol=0, strict=True
    )
