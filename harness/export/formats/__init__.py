"""One module an export format. Each has `write(plan, path)` and `opened(path, ends)`."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.errors import HarnessError, InputError

# The modules that each needs beyond TensorFlow. Its extra has its name.
FORMATS = {
    "graphdef": (),
    "saved_model": (),
    "onnx": ("onnx", "onnxruntime", "tf2onnx"),
    "tflite": ("ai_edge_litert",),
}


def require_installed(name: str) -> None:
    for module in FORMATS[name]:
        if importlib.util.find_spec(module) is None:
            raise InputError(
                f"the {name} format needs {module}. Install harness with its '{name}' extra: "
                f"pip install '/path/to/checkout[{name}]'."
            )


def load(name: str) -> Any:
    require_installed(name)
    return importlib.import_module(f"{__name__}.{name}")


@contextlib.contextmanager
def opened(name: str, path: Path, ends: Any) -> Iterator[Any]:
    """Yields a function that runs a batch in the format's own runtime."""

    def explained(action: Any, *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except HarnessError:
            raise
        except Exception as error:  # Each runtime has its own kinds.
            cause = str(error).strip().partition("\n")[0][:300].rstrip(". ")
            raise HarnessError(
                f"the {name} runtime cannot run this export: {cause}. Check the inputs' values, "
                "or use another --format."
            ) from None

    with contextlib.ExitStack() as stack:
        run = explained(stack.enter_context, load(name).opened(path, ends))
        yield lambda batch: explained(run, batch)
