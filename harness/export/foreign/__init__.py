"""Opens ONNX and TFLite files that any program wrote, by reading what the file says of itself."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.errors import HarnessError, InputError, first_line
from harness.export import formats

# Not imported at run time, because that module imports TensorFlow.
if TYPE_CHECKING:
    from harness.export.foreign.base import ForeignModel


def format_of(path: Path) -> str | None:
    """Returns "onnx" or "tflite" if `path` is a file of that format, and otherwise None."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        head = file.read(8)
    if head[4:] == b"TFL3" or path.suffix.lower() == ".tflite":
        return "tflite"
    return "onnx" if path.suffix.lower() == ".onnx" else None


@contextlib.contextmanager
def opened(name: str, path: Path) -> Iterator["ForeignModel"]:
    """Loads the file `path`, of the format `name`, in that format's runtime."""
    formats.require_installed(name)
    with contextlib.ExitStack() as stack:
        reader = importlib.import_module(f"{__name__}.{name}")
        with explained(f"the {name} runtime cannot load {path}", "Copy or export it again."):
            model: ForeignModel = stack.enter_context(reader.opened(path))

        def run(batch: Mapping[str, Any]) -> Mapping[str, Any]:
            remedy = "Check that the inputs are valid for the model."
            with explained(f"the {name} runtime cannot run {path}", remedy):
                return model.run(batch)

        yield model._replace(run=run)


@contextlib.contextmanager
def explained(what: str, remedy: str) -> Iterator[None]:
    """Turns any error of a runtime into an `InputError` that reads "`what`: cause. `remedy`"."""
    try:
        yield
    except (HarnessError, MemoryError):
        raise
    # Each runtime raises its own exception types.
    except Exception as error:
        raise InputError(f"{what}: {first_line(error)}. {remedy}") from None
