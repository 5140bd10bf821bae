"""Adapts training programs to managed training services, such as SageMaker.

To add a service, write a subclass of `Platform` and add it to `PLATFORMS`.
"""

from harness.platforms.base import Platform
from harness.platforms.sagemaker import SageMaker

PLATFORMS: tuple[type[Platform], ...] = (SageMaker,)


def current() -> Platform:
    """Returns the managed service that runs this process, or else a plain `Platform`."""
    return next(filter(None, (platform.find() for platform in PLATFORMS)), Platform())
