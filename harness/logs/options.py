"""Defines `LogOptions`, the settings that say where a run's logs go."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LogOptions:
    """The values of the flags that say where a run's logs go, and how much the console shows."""

    output_dir: Path
    dllog_path: Path
    tensorboard_dir: Path
    wandb_project: str | None
    mlflow_experiment: str | None
    verbose_logging: bool
    # Whether to write TensorBoard events and eval_results.txt. A benchmark must not mix its own
    # with those of a real run, and a read-only output directory cannot take them.
    keeps_results: bool
