"""SSD's config, schedules and losses."""

import re

import numpy as np
import pytest

from harness import InputError, app
from harness.compat import tf
from harness.models.detection.text_protos import Source
from harness.models.ssd import model_fn
from harness.models.ssd.flags import define_flags
from harness.models.ssd.pipeline import Pipeline
from harness.models.ssd.spec import MODEL
from tests.support.detection_jobs import RATE, nested
from tests.support.processes import ROOT

CONFIG = (ROOT / "flags/ssd_bccd.config").read_text()


def checked(text, override=None):
    pipeline = Pipeline(
        [Source(text, "a.config"), Source(nested(override) if override else "", "override")]
    )
    pipeline.check_use(trains=True)
    return pipeline


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "ssd_resnet18_v1_fpn",
            "ssd_mobilenet_v2",
            "type is 'ssd_mobilenet_v2'.*ssd_resnet101_v1_fpn",
        ),
        (
            "  ssd {",
            "  faster_rcnn {",
            "model.faster_rcnn is another architecture.*ssd_resnet50_v1_fpn",
        ),
        (
            "random_vertical_flip {}",
            "ssd_random_crop { operations { min_area: 1 } }",
            "options.ssd_random_crop is not supported",
        ),
        (
            "        depth: 64",
            "depth: 64 use_depthwise: true",
            "use_depthwise is true.*not supported",
        ),
        ("num_classes: 3", "num_classes: 0", "num_classes is 0.*from 1"),
        ("iou_threshold: 0.5", "iou_threshold: nan", "iou_threshold is nan"),
        ("score_converter: SIGMOID", "score_converter: TANH", "no value named TANH"),
        ("total_steps: 400", "total_steps: 4", "total_steps is below warmup_steps"),
        ("eval_config {", "graph_rewriter {} eval_config {", "graph_rewriter is not supported"),
        ("eval_config {", "eval_config { use_moving_averages: true", "use_moving_averages is true"),
        (
            "eval_config {",
            "eval_config { metrics_set: 'pascal_voc_detection_metrics'",
            "may only be",
        ),
        (
            "gradient_clipping_by_norm",
            "gradient_cliping_by_norm",
            "gradient_cliping_by_norm is not",
        ),
    ],
)
def test_a_config_is_refused_by_name_and_line(old, new, message):
    line = CONFIG[: CONFIG.index(old)].count("\n") + 1
    with pytest.raises(InputError, match=f"a.config, line {line}: .*{message}"):
        checked(CONFIG.replace(old, new))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant_learning_rate { learning_rate: .5 }", [0.5] * 6),
        (
            "manual_step_learning_rate { initial_learning_rate: 1 "
            "schedule { step: 2 learning_rate: 3 } schedule { step: 4 learning_rate: 2 } }",
            [1, 1, 3, 3, 2, 2],
        ),
        (
            "manual_step_learning_rate { initial_learning_rate: 1 "
            "schedule { step: 4 learning_rate: 3 } warmup: true }",
            [1, 1.5, 2, 2.5, 3, 3],
        ),
        (
            "cosine_decay_learning_rate { learning_rate_base: 2 warmup_learning_rate: 1 "
            "warmup_steps: 1 hold_base_rate_steps: 1 total_steps: 4 }",
            [1, 2, 2, 1, 0, 0],
        ),
    ],
    ids=["constant", "manual", "manual with warm-up", "cosine with a hold"],
)
def test_schedules(schedule, rates):
    text = re.sub(r"cosine_decay_learning_rate \{.*?\}", schedule, CONFIG, flags=re.DOTALL)
    found = model_fn.learning_rate(checked(text).message.train_config)(np.arange(6))
    assert list(found.numpy()) == pytest.approx(rates)


@pytest.mark.parametrize(
    "stated",
    [
        "weighted_sigmoid {}",
        "weighted_sigmoid_focal { gamma: 0.5 }",
        "weighted_sigmoid_focal { alpha: 0.3 }",
    ],
)
def test_class_losses(stated):
    text = re.sub(r"weighted_sigmoid_focal \{.*?\}", stated, CONFIG)
    logits, is_wanted = np.float32([-90, -2, 0.5, 3, 90] * 2), np.arange(10) < 5
    found = model_fn._class_losses(
        tf.constant(logits), is_wanted, checked(text).message.model.ssd.loss.classification_loss
    )
    right = 1 / (1 + np.exp(np.where(is_wanted, -logits, logits).astype(float)))
    gamma = 0.5 if "gamma" in stated else 2 * ("focal" in stated)
    alpha = np.where(is_wanted, 0.3, 0.7) if "alpha" in stated else 1
    np.testing.assert_allclose(found, -alpha * (1 - right) ** gamma * np.log(right), 1e-5, 1e-7)


def test_the_recipe_needs_only_its_data(ssd):
    words = (f"--flagfile={ROOT / 'flags/ssd_bccd.flags'}", "--model_dir=x", "--train_only")
    with pytest.raises(
        InputError, match=r"train_input_reader names no records.*--train_input_path"
    ):
        MODEL.plan(app.parse(define_flags, words), 1)
    flags = app.parse(define_flags, [*words, f"--train_input_path={ssd.data}"])
    assert MODEL.plan(flags, 1).serving["classes"] == {
        "names": {"1": "red", "2": "blue"},
        "ids": {"red": 1, "blue": 2, "/m/b": 2},
    }
    assert (flags.num_train_steps, flags.init_checkpoint) == (400, "hf://timm/resnet18.a1_in1k")


def test_an_override_replaces_lists_and_choices():
    readers = "".join(
        nested(f"{role}_input_reader.tf_record_input_reader input_path: 'PATH'")
        for role in ("train", "eval")
    )
    rate = nested(f"{RATE}.constant_learning_rate learning_rate: 3")
    texts = (CONFIG + readers.replace("PATH", "old"), readers.replace("PATH", "new") + rate)
    pipeline = Pipeline([Source(text, "") for text in texts])
    pipeline.check_use(trains=True)
    message = pipeline.message
    for reader in (message.train_input_reader, message.eval_input_reader[0]):
        assert reader.tf_record_input_reader.input_path == ["new"]
    assert float(model_fn.learning_rate(message.train_config)(np.int64(0))) == 3
    with pytest.raises(InputError, match=r"sample_1_of_n_examples .*only be 1"):
        checked(CONFIG, "train_input_reader sample_1_of_n_examples: 2")
