"""Where a job runs. To add a platform, write a subclass of `Platform` and add it to `PLATFORMS`."""

from harness.platforms.base import Platform
from harness.platforms.sagemaker import SageMaker

PLATFORMS: tuple[type[Platform], ...] = (SageMaker,)


def current() -> Platform:
    """The platform that started this process, or else an ordinary machine."""
    return next(filter(None, (platform.find() for platform in PLATFORMS)), Platform())
