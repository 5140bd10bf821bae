"""Feeds real FIFOs, one for each pass, as SageMaker's agent does."""

import contextlib
import errno
import os
import struct
import threading


def recordio(payload, flag=0):
    header = struct.pack("<II", 0xCED7230A, flag << 29 | len(payload))
    return header + payload + bytes(-len(payload) % 4)


class Feeder:
    """Each pass is a byte string. A FIFO appears only once the one before has been left."""

    def __init__(self, directory, channel, passes):
        self.opened, self._stop = 0, threading.Event()
        directory.mkdir(parents=True, exist_ok=True)
        self._thread = threading.Thread(target=self._feed, args=(directory, channel, passes))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join()

    def _feed(self, directory, channel, passes):
        for number, content in enumerate(passes):
            os.mkfifo(path := directory / f"{channel}_{number}")
            if (descriptor := self._open(path)) is None:
                return
            self.opened += 1
            with contextlib.suppress(BrokenPipeError):
                self._write(descriptor, memoryview(content))
            os.close(descriptor)

    def _open(self, path):
        while not self._stop.wait(0.002):
            try:
                return os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            except OSError as error:
                if error.errno != errno.ENXIO:  # No reader has come yet.
                    raise
        return None

    def _write(self, descriptor, rest):
        while rest and not self._stop.is_set():
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                self._stop.wait(0.002)
