"""The `entry_point` of a SageMaker estimator. Its hyperparameter `program` says what to run."""

from harness.sagemaker_job import start

start()
