"""The export formats. To add one, write a module with a `FORMAT`, and add its row to `FORMATS`."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.errors import HarnessError, InputError, first_line

# Not imported at run time, because that module imports TensorFlow.
if TYPE_CHECKING:
    from harness.export.formats.base import Format, Signature


class Row(NamedTuple):
    """One row of `FORMATS`: the facts about an export format that are needed to check flags.

    They are kept apart from the format's module, so that checking flags does not import TensorFlow.
    """

    # The optional packages that it needs. The pip extra that installs them has the format's name.
    needs: tuple[str, ...] = ()
    is_directory: bool = False
    has_text_form: bool = False
    parses_examples: bool = False


# Each key is also the name of the format's module.
FORMATS = {
    "graphdef": Row(has_text_form=True, parses_examples=True),
    "saved_model": Row(is_directory=True, parses_examples=True),
    "onnx": Row(needs=("onnx", "onnxruntime", "tf2onnx")),
    "tflite": Row(needs=("ai_edge_litert",)),
}


def require_installed(name: str) -> None:
    """Raises `InputError` if a package that the format `name` needs is not installed."""
    for module in FORMATS[name].needs:
        if importlib.util.find_spec(module) is None:
            raise InputError(
                f"the {name} format needs {module}, a Python package that is not installed. "
                f"Install harness with its '{name}' extra: pip install '/path/to/checkout[{name}]'."
            )


def load(name: str) -> "Format":
    """Imports the module of the format `name`, and returns its `Format`."""
    found: Format = importlib.import_module(f"{__name__}.{name}").FORMAT
    return found


@contextlib.contextmanager
def opened(name: str, path: Path, signature: "Signature") -> Iterator[Any]:
    """Loads an export in its format's runtime, and yields a function that runs one batch.

    `name` is the format, such as "onnx", and `signature` names the inputs and outputs. The function
    takes and returns arrays by name. Any error of the runtime is raised as a one-line
    `HarnessError`.
    """

    def explained(action: Any, *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except HarnessError:
            raise
        # Each runtime raises its own exception types.
        except Exception as error:
            raise HarnessError(
                f"the {name} runtime cannot run this export: {first_line(error)}. Check that the "
                "input values are valid for the model, or freeze it with another --format."
            ) from None

    with contextlib.ExitStack() as stack:
        run = explained(stack.enter_context, load(name).opened(path, signature))
        yield lambda batch: explained(run, batch)
