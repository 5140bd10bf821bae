"""Reads and writes models in Hugging Face's format, and downloads them from the hub."""

import contextlib
import importlib
import logging
import re
import urllib.parse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness.checkpoints.info import HfCheckpoint
from harness.errors import HarnessError, InputError, first_line
from harness.storage import files

log = logging.getLogger(__name__)

SCHEME = "hf://"
CONFIG, WEIGHTS, _PREPROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_FILES = (_TOKENIZER_CONFIG, "vocab.txt", "tokenizer.json", "added_tokens.json")
# A model of `sentence-transformers` has the first of these, and only such a model has the others.
MODULES, POOLING_CONFIG = "modules.json", "1_Pooling/config.json"
ENCODER_CONFIG, SENTENCE_CONFIG = "sentence_bert_config.json", "config_sentence_transformers.json"
_MODULE_FILES = (POOLING_CONFIG, ENCODER_CONFIG, SENTENCE_CONFIG)
_TEXT_FILES = (*_TOKENIZER_FILES, MODULES, *_MODULE_FILES)
_OPTIONAL_FILES = (_PREPROCESSOR, *_TEXT_FILES)
ALL_FILES = (CONFIG, WEIGHTS, *_OPTIONAL_FILES)
# OWNER/MODEL, then any @REVISION, then any /FILE.
_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^/]+))?(?:/(.*))?")
# The limit is large because a classifier's config lists every class name.
_MAX_CONFIG_BYTES = 1 << 24


def read(name: str) -> HfCheckpoint:
    """Loads a Hugging Face model's config and weights, and finds its tokenizer files.

    `name` is a local folder, or a hub name such as hf://OWNER/MODEL, which is downloaded first.
    """
    folder = locate(name)

    def config(file_name: str) -> dict[str, Any]:
        return files.read_json_object(folder / file_name, name, _MAX_CONFIG_BYTES)

    preprocessor = config(_PREPROCESSOR) if (folder / _PREPROCESSOR).exists() else {}
    others = {each: folder / each for each in _TEXT_FILES if (folder / each).exists()}
    return HfCheckpoint(name, config(CONFIG), preprocessor, _tensors(folder / WEIGHTS), others)


def locate(name: str) -> Path:
    """Returns the local folder of a Hugging Face model, downloading the model first if needed.

    `name` is a folder, or a hub name of the form [hf://]OWNER/MODEL[@REVISION]. It raises
    `InputError` if the folder has no model.safetensors.
    """
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name)
    if not (folder / WEIGHTS).is_file():
        raise InputError(
            f"{name} has no {WEIGHTS}. Pickled weights are never loaded, because they can run "
            "code. Save the model as safetensors, for example with save_pretrained() in "
            "transformers."
        )
    return folder


def fetch_file(name: str, usual: str, flag: str) -> Path:
    """Downloads one file of a model from the hub, and returns its local path.

    Args:
        name: hf://OWNER/MODEL[@REVISION][/FILE].
        usual: The file to download if `name` has no FILE.
        flag: The flag that gave the name, for error messages.
    """
    if not (found := _NAME.fullmatch(name.removeprefix(SCHEME))):
        raise InputError(
            f"{flag}: {name} is not a hub name. Write it as hf://OWNER/MODEL[@REVISION][/FILE]."
        )
    file_name = found[3] or usual
    try:
        return _Repository(found[1], found[2], file_name).fetch(file_name)
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        raise HarnessError(
            f"{flag}: cannot fetch {file_name} of {SCHEME}{found[1]}: {first_line(error)}. Check "
            "the model's name and the network, or pass the path of a local file."
        ) from None


def write(folder: Path, tensors: Mapping[str, Any], others: Mapping[str, bytes]) -> None:
    """Creates `folder`, which must not exist, and writes a Hugging Face model into it.

    Args:
        folder: The directory to create.
        tensors: The weights as NumPy arrays, by name. They go into model.safetensors.
        others: The content of each further file, such as config.json, by its relative path.
    """
    from safetensors.numpy import save

    # safetensors writes an array's raw memory, so a transposed view must be copied first.
    packed = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    folder.mkdir()
    for name, content in {WEIGHTS: save(packed, {"format": "pt"}), **others}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _download(name: str) -> Path:
    found = _NAME.fullmatch(name.removeprefix(SCHEME))
    if not found or found[3] or Path(name).exists():
        raise InputError(
            f"{name} is neither a folder nor a hub name. Pass a folder that holds a Hugging Face "
            "model, or a name of the form OWNER/MODEL[@REVISION]."
        )
    file_name = CONFIG
    try:
        repository = _Repository(found[1], found[2], CONFIG)
        folder = repository.fetch(CONFIG).parent
        for file_name in _OPTIONAL_FILES:
            if file_name not in _MODULE_FILES or (folder / MODULES).exists():
                repository.fetch_if_present(file_name, folder)
        # The weights come last, so that a cache that has them is known to be complete.
        repository.fetch(file_name := WEIGHTS)
        return folder
    except Exception as error:  # The hub client lets its HTTP library's errors through.
        raise HarnessError(
            f"{name} is not a folder, and its {file_name} cannot be fetched from the Hugging Face "
            f"hub: {first_line(error)}. Check the model's name and the network, or pass a local "
            "folder."
        ) from None


class _Repository:
    """Fetches the files of one revision of a Hugging Face model, through the hub client's cache.

    If some file of the model is cached, the constructor tests the connection once. If that fails,
    only the cache is used from then on.

    Args:
        name: The model's OWNER/MODEL.
        revision: A branch, tag or commit, or None for "main".
        first_file: The file that will be fetched first, which is the first looked for in the cache.
    """

    def __init__(self, name: str, revision: str | None, first_file: str) -> None:
        import huggingface_hub

        self._hub, self._name = huggingface_hub, name
        self._revision = urllib.parse.unquote(revision or "main")
        self._is_offline = False
        cached = (x for x in (first_file, *ALL_FILES) if isinstance(self._cached(x), str))
        if known_file := next(cached, None):
            # Test the connection once. The client would wait and retry for each file in turn.
            url = huggingface_hub.hf_hub_url(name, known_file, revision=self._revision)
            try:
                huggingface_hub.get_hf_file_metadata(url)
            except Exception:  # A firewall may refuse, drop or answer it.
                self._is_offline = True

    def fetch(self, file_name: str) -> Path:
        """Returns the local path of one of the model's files, downloading it if needed."""
        options: dict[str, Any] = {"revision": self._revision, "local_files_only": self._is_offline}
        return Path(self._hub.hf_hub_download(self._name, file_name, **options))

    def fetch_if_present(self, file_name: str, snapshot: Path) -> None:
        """Downloads an optional file of the model, and does nothing if the model has no such file.

        `snapshot` is the folder of this revision in the hub client's cache. A lost connection
        raises, so that it is not mistaken for a file that the model lacks. The exception is a
        cached model that gives the same results without the file, for which it logs a warning.
        """
        from huggingface_hub import errors

        try:
            self.fetch(file_name)
        except errors.LocalEntryNotFoundError as error:
            answer = getattr(error.__cause__, "response", None)
            if getattr(answer, "status_code", None) == 404:
                # The client caches that a file is absent only after the hub's own 404. Do the same
                # for a mirror's plain 404.
                note = snapshot.parents[1] / ".no_exist" / snapshot.name / file_name
                with contextlib.suppress(OSError):
                    note.parent.mkdir(parents=True, exist_ok=True)
                    note.touch()
            elif self._cached(file_name) is None:
                is_usable = (snapshot / WEIGHTS).exists() and not _may_need(snapshot, file_name)
                if not (self._is_offline and is_usable):
                    raise
                log.warning(
                    "the Hugging Face hub is out of reach, and the cache has no %s for %s. The "
                    "model is loaded without that optional file.",
                    file_name,
                    self._name,
                )
        except errors.EntryNotFoundError:
            pass

    def _cached(self, file_name: str) -> object:
        """Looks up one of the model's files in the hub client's cache, without using the network.

        Returns the file's path as a string, or the client's marker object if the model is known to
        lack the file, or None if the cache knows nothing of it.
        """
        return self._hub.try_to_load_from_cache(self._name, file_name, revision=self._revision)


def _may_need(snapshot: Path, file_name: str) -> bool:
    """Returns whether a cached model might give other results without the optional `file_name`.

    It is asked when the hub cannot be reached and that file is not in `snapshot`, the model's cache
    folder. If the answer is False, the model is loaded without the file.
    """
    if file_name == MODULES:  # Only a model with no head can be an embedding model.
        classes = files.read_json_object(snapshot / CONFIG, "", _MAX_CONFIG_BYTES)
        return any(str(name).endswith("Model") for name in classes.get("architectures") or ())
    has_vocabulary = any((snapshot / name).exists() for name in _TOKENIZER_FILES)
    return file_name in _MODULE_FILES or (file_name == _TOKENIZER_CONFIG and has_vocabulary)


def _tensors(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    importlib.import_module("ml_dtypes")  # Importing it adds bfloat16 to NumPy.
    try:
        return dict(load_file(path))
    except (SafetensorError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Download or save it again.") from None
