"""Adapts training programs to managed training services, such as SageMaker.

To add a service, write a subclass of `Platform` and add it to `PLATFORMS`.
"""

from harness.platforms.base import Platform
from harness.platforms.sagemaker import SageMaker

PLATFORMS: tuple[type[Platform], ...] = (SageMaker,)


def current() -> Platform:
    """Returns the `Platform` of the managed service, such as SageMaker, that runs this process.

    On an ordinary machine it returns the base `Platform`, which adds no flags and collects nothing.
    """
    return next(filter(None, (platform.find() for platform in PLATFORMS)), Platform())
