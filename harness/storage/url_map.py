"""Maps local directories back to the URLs that they mirror, so that messages show the URLs."""

from pathlib import Path

_URL_OF: dict[str, str] = {}


def register(local: Path, url: str) -> None:
    """Records that the directory `local` is a copy of `url`, so that messages can show the URL."""
    _URL_OF[str(local)] = url


def stands_for_url(place: str) -> bool:
    """Returns whether the path `place` is in a local directory that mirrors a URL."""
    return with_urls(place) != place


def with_urls(text: str) -> str:
    """Returns `text` with each local copy of an S3 or GCS directory replaced by the original URL.

    Messages then name the place that the user gave, and not a path in the cache.
    """
    for local, url in _URL_OF.copy().items():
        text = text.replace(local, url)
    return text
