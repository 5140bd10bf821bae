"""A model's config and safetensors, in a folder or on the Hugging Face hub."""

import importlib
import logging
import re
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
_TOKENIZER_FILES = ("tokenizer_config.json", "vocab.txt", "tokenizer.json")
ALL_FILES = (CONFIG, WEIGHTS, _PREPROCESSOR, *_TOKENIZER_FILES)
_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
# Configs list every class name.
_MAX_CONFIG_BYTES = 1 << 24


def read(name: str) -> HfCheckpoint:
    folder = locate(name)

    def config(file_name: str) -> dict[str, Any]:
        return files.read_json_object(folder / file_name, name, _MAX_CONFIG_BYTES)

    preprocessor = config(_PREPROCESSOR) if (folder / _PREPROCESSOR).exists() else {}
    others = {each: folder / each for each in _TOKENIZER_FILES if (folder / each).exists()}
    return HfCheckpoint(name, config(CONFIG), preprocessor, _tensors(folder / WEIGHTS), others)


def locate(name: str) -> Path:
    """The model's folder, downloaded if need be."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name)
    if not (folder / WEIGHTS).is_file():
        raise InputError(
            f"{name} has no {WEIGHTS}. Pickled weights are never loaded, because they can run "
            "code; save the model as safetensors."
        )
    return folder


def fetch_file(name: str, usual: str, flag: str) -> Path:
    """The file of hf://OWNER/MODEL/FILE, or the `usual` one of hf://OWNER/MODEL."""
    import huggingface_hub

    found = re.fullmatch(rf"({_REPOSITORY})(?:/(.*))?", name.removeprefix(SCHEME))
    if not found:
        raise InputError(f"{flag}: {name} is not a hub name such as hf://owner/model. Correct it.")
    try:
        return Path(huggingface_hub.hf_hub_download(found[1], found[2] or usual))
    except Exception as error:  # The client passes on those of its HTTP library.
        raise HarnessError(
            f"{flag}: cannot fetch {found[2] or usual} of {SCHEME}{found[1]}: {first_line(error)}. "
            "Check the name and the network, or give a file."
        ) from None


def write(folder: Path, tensors: Mapping[str, Any], others: Mapping[str, bytes]) -> None:
    from safetensors.numpy import save

    # The library writes an array's memory as it lies, so a transposed view must be copied.
    packed = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    folder.mkdir()
    for name, content in {WEIGHTS: save(packed, {"format": "pt"}), **others}.items():
        (folder / name).write_bytes(content)


def _download(name: str) -> Path:
    repository = name.removeprefix(SCHEME)
    if not re.fullmatch(_REPOSITORY, repository) or Path(name).exists():
        raise InputError(f"{name} is neither a folder nor a hub name such as owner/model.")
    import huggingface_hub
    from huggingface_hub import constants, errors

    try:
        for file_name in ALL_FILES:
            try:
                folder = Path(huggingface_hub.hf_hub_download(repository, file_name)).parent
            except errors.EntryNotFoundError as error:
                # That kind is a lost connection, or a mirror's plain 404. The cache may know more.
                answer = getattr(error.__cause__, "response", None)
                is_unknown = (
                    isinstance(error, errors.LocalEntryNotFoundError)
                    and getattr(answer, "status_code", None) != 404
                    and huggingface_hub.try_to_load_from_cache(repository, file_name) is None
                )
                if file_name in (CONFIG, WEIGHTS) or (is_unknown and not constants.HF_HUB_OFFLINE):
                    raise
                if is_unknown:
                    log.warning(
                        "HF_HUB_OFFLINE is set, and the cache has no %s for %s.", file_name, name
                    )
        return folder
    except Exception as error:  # The client passes on those of its HTTP library.
        raise HarnessError(
            f"{name} is not a folder, and its {file_name} cannot be fetched from the "
            f"hub: {first_line(error)}. Check the name and the network, or give a folder."
        ) from None


def _tensors(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    importlib.import_module("ml_dtypes")  # It teaches NumPy bfloat16.
    try:
        return dict(load_file(path))
    except (SafetensorError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Download or save it again.") from None
