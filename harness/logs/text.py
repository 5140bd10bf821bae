"""Makes text from users' files safe to print on a terminal or in a report."""


def plain(text: str) -> str:
    """Returns `text` with unprintable characters, such as control codes, as backslash escapes."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
