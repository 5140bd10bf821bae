"""`LogOptions`: where a run's logs go."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LogOptions:
    """The flags that the log writers read."""

    output_dir: Path
    dllog_path: Path
    tensorboard_dir: Path
    wandb_project: str | None
    mlflow_experiment: str | None
    # False in a benchmark, which leaves no events or scores among those of a real run,
    # and where the run is read-only.
    keeps_results: bool
