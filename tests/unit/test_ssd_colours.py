"""SSD's colour augmentations, against pixels and draws of the Object Detection API's.

`ssd_colours.json` holds what its `preprocessor` gave on TensorFlow 1.15: each option's range of
amounts in 3,000 draws, and the pixels for two of them.
"""

import json

import numpy as np
import pytest

from harness.compat import tf
from harness.models.ssd import colours, schema
from tests.support.processes import ROOT

RECORDED = json.loads((ROOT / "tests/support/ssd_colours.json").read_text())


def changes(case):
    option = schema.Pipeline().train_config.data_augmentation_options.add()
    settings = getattr(option, case["option"])
    for name, value in case["settings"].items():
        setattr(settings, name, value)
    return colours.changes(case["option"], settings)


@pytest.mark.parametrize("case", RECORDED["options"], ids=lambda case: case["option"])
def test_each_option_draws_alike_and_gives_the_same_pixels(case):
    # There a draw from 0 to 1 is compared with the probability, and here that is subtracted.
    shift = case["settings"].get("probability", 0)
    assert [x.kind for x in changes(case)] == list(case["ranges"])
    for kind, low, high in changes(case):
        assert [low + shift, high + shift] == pytest.approx(case["ranges"][kind], abs=0.002)
    with tf.Graph().as_default(), tf.Session():
        for run in case["runs"]:
            image = tf.constant(RECORDED["image"])
            for change in changes(case):
                amount = tf.constant(run["draws"][change.kind]) - shift
                image = colours.adjusted(image, change.kind, amount)
            np.testing.assert_allclose(image.eval(), run["pixels"], atol=0.002)


def test_amounts_follow_from_the_key_and_cover_their_range():
    with tf.Graph().as_default(), tf.Session():
        key, grey = tf.placeholder(tf.int32, [2]), tf.fill([2, 2, 3], tf.constant(128, tf.uint8))
        pixel = colours.augmented(grey, changes(RECORDED["options"][0]), key)[0, 0, 0]
        found = [pixel.eval({key: [number, 0]}) for number in (*range(200), 0)]
    assert found[0] == found[-1] and 77 <= min(found) < 80 and 176 < max(found) <= 179
