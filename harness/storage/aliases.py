"""Which local directories stand for which URLs, so that messages and manifests name the URLs."""

from pathlib import Path

_URL_OF: dict[str, str] = {}


def register(local: Path, url: str) -> None:
    _URL_OF[str(local)] = url


def stands_for_url(place: str) -> bool:
    return spoken(place) != place


def spoken(text: str) -> str:
    for local, url in _URL_OF.copy().items():
        text = text.replace(local, url)
    return text
