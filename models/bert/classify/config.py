"""What the classifier's `model_fn` is built from."""

from collections.abc import Sequence
from dataclasses import dataclass

from harness.models.bert.config import BertConfig
from harness.models.bert.dialects import Optimization


@dataclass(frozen=True)
class Settings:
    """The settings that the classifier's `model_fn` is built from."""

    config: BertConfig
    # None, for regression.
    labels: Sequence[str]
    metrics: Sequence[str]
    optimization: Optimization
    manual_fp16: bool
    multi_label: bool = False
