"""Keeps the clients of Weights & Biases and MLflow on this machine."""


def tracker_environment(root):
    return {
        **{f"WANDB_{name}_DIR": str(root / "home") for name in ("CONFIG", "CACHE", "DATA")},
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": f"sqlite:///{root}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }
