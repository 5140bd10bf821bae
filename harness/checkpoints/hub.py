"""Reads a model's config and safetensors from a folder or from the Hugging Face hub."""

import importlib
import re
from pathlib import Path
from typing import Any

from harness import files
from harness.bundle import Published
from harness.errors import HarnessError, InputError

_CONFIG, _PREPROCESSOR, _WEIGHTS = "config.json", "preprocessor_config.json", "model.safetensors"
# Configs list every class name.
_MAX_CONFIG_BYTES = 1 << 24


def read(name: str) -> Published:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = _download(name)
    if not (folder / _WEIGHTS).is_file():
        raise InputError(
            f"{name} has no {_WEIGHTS}. Pickled weights are never loaded, because they can run "
            "code; save the model as safetensors."
        )

    def config(file_name: str) -> dict[str, Any]:
        return files.read_json_object(folder / file_name, name, _MAX_CONFIG_BYTES)

    preprocessor = config(_PREPROCESSOR) if (folder / _PREPROCESSOR).exists() else {}
    return Published(name, config(_CONFIG), preprocessor, _tensors(folder / _WEIGHTS))


def _download(name: str) -> Path:
    repository = name.removeprefix("hf://")
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repository) or Path(name).exists():
        raise InputError(f"{name} is neither a folder nor a hub name such as owner/model.")
    import huggingface_hub
    from huggingface_hub import errors

    def fetch(file_name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(repository, file_name))

    try:
        folder = fetch(_CONFIG).parent
        for optional in (_PREPROCESSOR, _WEIGHTS):
            try:
                fetch(optional)
            except errors.EntryNotFoundError:
                if optional == _WEIGHTS and not (folder / _WEIGHTS).exists():
                    raise
        return folder
    except Exception as error:  # The client passes on those of its HTTP library.
        reason = str(error).strip().partition("\n")[0][:200].rstrip(". ")
        raise HarnessError(
            f"{name} is not a folder, and its {_CONFIG} and {_WEIGHTS} cannot be fetched from the "
            f"hub: {reason}. Check the name and the network, or give a folder."
        ) from None


def _tensors(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    importlib.import_module("ml_dtypes")  # It teaches NumPy bfloat16.
    try:
        return dict(load_file(path))
    except (SafetensorError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read ({error}). Download or save it again.") from None
