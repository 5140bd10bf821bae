"""Maps local directories back to the URLs that they stand for, for messages and manifests."""

from pathlib import Path

_URL_OF: dict[str, str] = {}


def register(local: Path, url: str) -> None:
    _URL_OF[str(local)] = url


def stands_for_url(place: str) -> bool:
    return with_urls(place) != place


def with_urls(text: str) -> str:
    for local, url in _URL_OF.copy().items():
        text = text.replace(local, url)
    return text
