"""The export formats. To add one, write a module with a `FORMAT`, and add its row to `FORMATS`."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.errors import HarnessError, InputError, first_line

if TYPE_CHECKING:  # It imports TensorFlow.
    from harness.export.formats.base import Format, Signature


class Row(NamedTuple):
    """What the flags' checks must know of a format, before its module imports TensorFlow."""

    # The modules that it needs besides. The extra that installs them has the format's name.
    needs: tuple[str, ...] = ()
    is_directory: bool = False
    has_text_form: bool = False
    parses_examples: bool = False


# By the name of its module.
FORMATS = {
    "graphdef": Row(has_text_form=True, parses_examples=True),
    "saved_model": Row(is_directory=True, parses_examples=True),
    "onnx": Row(needs=("onnx", "onnxruntime", "tf2onnx")),
    "tflite": Row(needs=("ai_edge_litert",)),
}


def require_installed(name: str) -> None:
    for module in FORMATS[name].needs:
        if importlib.util.find_spec(module) is None:
            raise InputError(
                f"the {name} format needs {module}. Install harness with its '{name}' extra: "
                f"pip install '/path/to/checkout[{name}]'."
            )


def load(name: str) -> "Format":
    found: Format = importlib.import_module(f"{__name__}.{name}").FORMAT
    return found


@contextlib.contextmanager
def opened(name: str, path: Path, signature: "Signature") -> Iterator[Any]:
    """`Format.opened`, with the runtime's errors explained."""

    def explained(action: Any, *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except HarnessError:
            raise
        except Exception as error:  # Each runtime has its own kinds.
            raise HarnessError(
                f"the {name} runtime cannot run this export: {first_line(error)}. Check the "
                "inputs' values, or use another --format."
            ) from None

    with contextlib.ExitStack() as stack:
        run = explained(stack.enter_context, load(name).opened(path, signature))
        yield lambda batch: explained(run, batch)
