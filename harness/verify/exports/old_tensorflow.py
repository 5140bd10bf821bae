"""Runs a stored model in the process of another Python, which has the old TensorFlow."""

import contextlib
import json
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.errors import InputError, first_line
from harness.verify.probe import runs, serving


@contextlib.contextmanager
def opened(
    python: Path, request: Mapping[str, Any], timings: list[float]
) -> Iterator[tuple[str, serving.Run]]:
    """Yields the release of TensorFlow that `python` has, and a function that runs a model there.

    Args:
        python: The interpreter.
        request: The model, as `probe.serving.load` takes it.
        timings: Gets the seconds of each run, without the time that passing the arrays takes.
    """
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (scratch / "request.json").write_text(json.dumps(request))
        # A copy, since Python would let the file's neighbours hide packages of the same names.
        command = [str(python), shutil.copy(serving.__file__, scratch), str(scratch)]
        log, pipe = stack.enter_context((scratch / "log").open("wb")), subprocess.PIPE
        try:
            child = subprocess.Popen(
                command,
                bufsize=0,
                stdin=pipe,
                stdout=pipe,
                stderr=log,
                env=runs.inherited_environment(),
            )
        except OSError as error:
            raise InputError(
                f"--reference_python: cannot start {python}: {error.strerror}. Pass the path of "
                "the Python that has the old TensorFlow."
            ) from None
        stack.enter_context(child)
        stack.callback(child.kill)

        def answer(action: str) -> Any:
            assert child.stdout
            # A wrapper script may print lines of its own before Python starts.
            line = next((x for x in child.stdout if x.startswith(b'{"')), None)
            if line is None:
                said = (scratch / "log").read_text(errors="replace").strip().rpartition("\n")[2]
                raise InputError(
                    f"--reference_python: {python} ended with status {child.wait()} while it was "
                    f"to {action} the first model: {first_line(said or 'it printed nothing')}. "
                    "Check that it is Python 3.6 or later, and can import TensorFlow."
                )
            if "error" in (reply := json.loads(line)):
                raise InputError(
                    f"the TensorFlow of {python} cannot {action} the first model: "
                    f"{first_line(reply['error'])}. Check that the model and its inputs suit that "
                    "release, or remove --reference_python."
                )
            return reply

        def run(arrays: Sequence[Any]) -> list[Any]:
            assert child.stdin
            serving.save(str(scratch / "inputs.npz"), arrays)
            with contextlib.suppress(BrokenPipeError):
                child.stdin.write(b"\n")
            timings.append(answer("run")["seconds"])
            return serving.restore(str(scratch / "outputs.npz"))

        yield answer("load")["version"], run
