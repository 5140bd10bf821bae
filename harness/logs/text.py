"""Users' text, made safe to show."""


def plain(text: str) -> str:
    """Control characters, and those that reverse the text around them, are spelled out."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
