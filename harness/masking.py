"""Keeps passwords, tokens and keys out of logs, manifests and messages.

A secret is recognized by its name: that of a flag, an environment variable, a JSON key, a URL's
query parameter or any NAME=VALUE. The password in a URL is a secret too. Once a value has been
remembered as a secret, it is also masked wherever else it appears.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

MASK = "***"

# Each pattern is searched in a name's lower-case words, joined by underscores.
_PASSWORD = re.compile(r"passw(or)?d|passphrase|secret(?![a-z])|_(pwd|pw|pin)$")
_CREDENTIAL = re.compile(
    r"(token|credentials?|webhook(_url)?|connection_string|(?<!by)pass)$"
    r"|(access|account|api|app|auth|encryption|license|master|private|signing|ssh|wandb)_?key"
    r"|(^|_)(auth|authorization|cookie|creds|dsn|jwt|pat|pwd|sas|sig)$|_signature$"
)
# These names are also common for features and settings, so they count as secrets only if the value
# looks random.
_DOUBTFUL = re.compile(r"(^|_)(keys?|token|auth|credentials?)(_|$)")
_RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]{8,}|[A-Za-z]{24,}")
# Names that are never secrets: those that say where a secret is kept (token_file), and the tokens
# and keys of machine learning (mask_token, label_key).
_HARMLESS = re.compile(
    r"_(file|path|dir|env|name)$|(serving|input|model)_signature$"
    r"|(^|_)(bos|cls|end|eos|mask|oov|pad|sep|start|stop|unk|unknown|per|is)_token$"
    r"|(^|_)(class|feature|id|image|input|label|metric|output|prediction|signature|signature_def"
    r"|sort|target|text|weight)s?_keys?$"
)
# A value that looks random, for asking whether a name could hold a secret at all.
_ANY_SECRET = "a1" * 8
_SPECIAL_TOKEN = re.compile(r"<[^<>]+>|\[[A-Z]+\]")
# A URL's "key" and "signature" parameters are secrets, though flags of those names seldom are.
_URL_PARAMETERS = ("key", "signature")

_URL_PASSWORD = re.compile(r"://(?:[^\s/:@]*:(?!\d+(?:/|\s|$))([^\s\"']{1,4096})|([^\s/:@]+))@")
_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)(\\?["']\s*:\s*|\s*=\s*|:\s*|\s+)""")
_VALUE = re.compile(
    r"""\\?"((?:[^"\\]|\\[^"])*)|'([^']*)|(?:Bearer |Basic )?((?:(?!,[\w.-]+=)[^\s&;])+)"""
)
_UNQUOTED = 3  # The group of _VALUE that matches an unquoted value.
# Limits recursion. JSON with more brackets than this is searched as plain text.
_MAX_NESTING = 200
# Shorter secrets are not searched for in other text, where they would match unrelated words.
_SHORTEST_SEARCHED = 6

_known: set[str] = set()


def masked(value: Any, name: str = "", depth: int = 0) -> Any:
    """Returns a copy of a value with every secret in it replaced by `***`, safe to log or store.

    Secrets are passwords, tokens and keys. A value that is masked because of its name is also
    remembered, so that it is masked wherever it appears later.

    Args:
        value: A flag's value, or a nested mapping, list or tuple of such values.
        name: The name of the flag or key that holds `value`. If it is a secret's name, such as
            `db_password`, the whole value is masked.
        depth: The current depth of recursion. Callers leave it at 0.
    """
    if depth > _MAX_NESTING:
        return MASK
    if _is_secret(name, value):
        remember(value, name)
        return MASK
    if isinstance(value, Mapping):
        return {key: masked(item, str(key), depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(masked(item, "", depth + 1) for item in value)
    if not isinstance(value, str):
        return value
    if (parsed := _json_in(value)) and (safe := masked(parsed)) != parsed:
        value = json.dumps(safe)
    return _masked_text(value, is_message=False)


def masked_message(text: str) -> str:
    """Returns a log or error message with every secret in it replaced by `***`.

    Unlike `masked`, it does not treat "token: word" or "--token word" as an assignment, since those
    occur in ordinary sentences.
    """
    return _masked_text(text, is_message=True)


def remember(value: Any, name: str = "") -> None:
    """Records the passwords, tokens and keys in `value`, to mask them wherever they appear later.

    They go into a process-wide set, which `masked` and `masked_message` search their text for.
    Secrets shorter than 6 characters are left out, since they would match unrelated words.

    Args:
        value: A string, or a nested mapping, list or tuple.
        name: The name of the flag or key that holds `value`, if any. If it is a secret's name, such
            as `db_password`, all of `value` is a secret.
    """
    _known.update(x for x in _secrets_in(value, name) if len(x) >= _SHORTEST_SEARCHED)


def _secrets_in(value: Any, name: str, is_inside_secret: bool = False) -> Iterator[str]:
    is_secret = is_inside_secret or _is_secret(name, value)
    if isinstance(value, str) and (parsed := _json_in(value)):
        value = parsed
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(item, str(key), is_secret)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, "", is_secret)
    elif is_secret:
        # Do not mask the path of a credentials file, which messages about that file need.
        yield from [] if os.path.isabs(str(value)) and os.path.exists(str(value)) else [str(value)]
    elif isinstance(value, str):
        yield from (value[start:end] for start, end in _spans(value, is_message=False))


def _is_secret(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or (isinstance(value, str) and not value):
        return False
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    words = "_".join(re.findall(r"[a-z]+", spaced.lower()))
    if _HARMLESS.search(words):
        return False
    if _PASSWORD.search(words):
        return True
    if not isinstance(value, str):
        return isinstance(value, Mapping | list | tuple) and bool(_CREDENTIAL.search(words))
    if _CREDENTIAL.search(words):
        return not _SPECIAL_TOKEN.fullmatch(value)
    return bool(_DOUBTFUL.search(words) and _RANDOM_LOOKING.fullmatch(value))


def _json_in(text: str) -> Any:
    if text.lstrip().startswith(("{", "[")) and text.count("{") + text.count("[") <= _MAX_NESTING:
        with contextlib.suppress(ValueError):
            return json.loads(text)
    return None


def _masked_text(text: str, is_message: bool) -> str:
    spans = list(_spans(text, is_message))
    for secret in _known.copy():
        spans += (found.span() for found in re.finditer(re.escape(secret), text))
    parts, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def _spans(text: str, is_message: bool) -> Iterator[tuple[int, int]]:
    """Yields the start and end index of each secret in `text`, so that it can be masked.

    A secret is the password in a URL, or the value after a secret's name, as in `api_key=VALUE`.

    Args:
        text: The text to search.
        is_message: Whether `text` is a log or error message. "name: value" and "--name value" then
            do not count, since they occur in ordinary sentences.
    """
    for url in _URL_PASSWORD.finditer(text):
        yield url.span(url.lastindex or 0)
    done = 0
    for named in _NAME.finditer(text):
        name, separator = named[1], named[2].strip()
        # Only a command line has "--name value", and only a header or YAML has "name: value".
        if separator in ("", ":") and (is_message or not (separator or name.startswith("--"))):
            continue
        is_in_url = text[named.start() - 1 : named.start()] in ("?", "&")
        is_url_secret = is_in_url and name.lower() in _URL_PARAMETERS
        if named.start() < done or not (is_url_secret or _is_secret(name, _ANY_SECRET)):
            continue
        if found := _VALUE.match(text, named.end()):
            value = found[group := found.lastindex or 0]
            if group == _UNQUOTED:
                value = value.rstrip("\"'}],")
                is_number = value.isdecimal() and not (is_in_url or _is_secret(name, 0))
                if is_number or value.lower() in ("true", "false", "null", "none"):
                    continue
            if value and (is_url_secret or _is_secret(name, value)):
                done = found.start(group) + len(value)
                yield found.start(group), done
