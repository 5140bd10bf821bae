"""Reads the FIFOs of a SageMaker Pipe channel, which has one for each pass over its data."""

import contextlib
import fcntl
import io
import os
import select
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.data.formats import framing
from harness.errors import HarnessError, InputError
from harness.storage import lock

USUAL_TIMEOUT_SECS = 120
_BUFFER_BYTES = 1 << 20
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Pipe:
    """A SageMaker Pipe channel, whose passes (epochs) are the FIFOs CHANNEL_0, CHANNEL_1, etc.

    The FIFOs are in `pipe_dir`. `state_dir` holds the count of passes that have been read, and
    `timeout_secs` limits each wait for a FIFO to appear or to send data.
    """

    channel: str
    pipe_dir: Path
    state_dir: Path
    timeout_secs: float = USUAL_TIMEOUT_SECS

    def frames(
        self, kind: str | None, may_skip: int = 0, on_corrupt: Callable[[int], None] | None = None
    ) -> Iterator[tuple[str, framing.Frame]]:
        """Yields each record of the channel's next pass, with the path of the pass's FIFO.

        The pass is used up as soon as its first record is requested.

        Args:
            kind: One of `framing.FORMATS`, or None to detect RecordIO or TFRecord.
            may_skip: How many consecutive TFRecords with a bad checksum may be skipped.
            on_corrupt: If set, it is called with the offset of each such record instead.
        """
        path = self.pipe_dir / f"{self.channel}_{self._next_pass()}"
        with io.BufferedReader(_Fifo(path, self), _BUFFER_BYTES) as stream:
            try:
                kind = kind or framing.detect(stream.peek(4))
                for frame in framing.frames(stream, kind, may_skip, on_corrupt=on_corrupt):
                    yield str(path), frame
            except framing.FramingError as error:
                raise InputError(
                    f"the channel {self.channel}: {path}, {error}. Check that the channel's files "
                    "are intact and in the expected record format."
                ) from None

    def _next_pass(self) -> int:
        """Returns the number of the next unread pass, and counts that pass as read.

        The count outlives the process, in the same file that AWS's own reader uses.
        """
        state = self.state_dir / f".{self.channel}-pipe_mode-state"
        with lock.held(self.state_dir / f".{self.channel}-pipe_mode-lock", "the pipe's state"):
            text = state.read_text(errors="replace").strip() if state.exists() else ""
            if text and not text.isdecimal():
                raise InputError(
                    f"{state} should hold the number of the pipe's next pass, but holds other "
                    "text. Delete the file to start from pass 0."
                )
            state.write_text(str(int(text or 0) + 1))
        return int(text or 0)


class _Fifo(io.FileIO):
    """Reads the FIFO `path` with a timeout, where the built-in `open` or `read` could wait forever.

    It raises `HarnessError` if the FIFO does not appear, or sends nothing, within the
    `timeout_secs` of `pipe`, the SageMaker channel that it belongs to.
    """

    def __init__(self, path: Path, pipe: Pipe) -> None:
        self._path, self._pipe = path, pipe
        deadline = time.monotonic() + pipe.timeout_secs
        while not path.exists():
            if time.monotonic() > deadline:
                is_first = path.name == f"{pipe.channel}_0"
                raise self._timed_out(
                    "did not appear" if is_first else "did not appear, so the passes are used up"
                )
            time.sleep(_POLL_SECONDS)
        super().__init__(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        with contextlib.suppress(OSError, AttributeError):
            fcntl.fcntl(self.fileno(), fcntl.F_SETPIPE_SZ, _BUFFER_BYTES)
        self._waiter = select.poll()
        self._waiter.register(self.fileno(), select.POLLIN)

    def readinto(self, buffer: Any) -> int:
        # Until a writer has come, a read would report the end, but a poll waits.
        while self._waiter.poll(1000 * self._pipe.timeout_secs):
            with contextlib.suppress(BlockingIOError):
                return os.readv(self.fileno(), [buffer])
        raise self._timed_out("sent nothing")

    def _timed_out(self, event: str) -> HarnessError:
        return HarnessError(
            f"the channel {self._pipe.channel} has waited {self._pipe.timeout_secs:g} s for data, "
            f"and {self._path} {event}. Check the channel's data source, or raise "
            "--pipe_timeout_secs (timeout_secs in PipeModeDataset)."
        )
