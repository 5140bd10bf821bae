"""Has the Linux kernel refuse writes, with Landlock, which needs no privilege."""

import ctypes
import os
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_SET_NO_NEW_PRIVS = 38
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14


def allow_writes_only_under(*directories: str) -> bool:
    """Confines this thread, and the threads and programs it starts. Returns whether it could."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)

    def call(*arguments: object) -> int:
        return int(libc.syscall(*(ctypes.c_long(x) if type(x) is int else x for x in arguments)))

    version = call(_CREATE_RULESET, None, 0, 1)
    # Version 1 refuses every rename into another directory, which a sharded Saver needs.
    if version < 2:
        return False
    writes = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER | (_TRUNCATE if version > 2 else 0)
    ruleset = call(_CREATE_RULESET, struct.pack("=Q", writes), 8, 0)
    if ruleset < 0:
        return False
    try:
        # GPUs and terminals are in /dev, and so are the semaphores of `multiprocessing`.
        for directory in filter(os.path.isdir, (*directories, "/dev", "/proc")):
            opened = os.open(directory, os.O_RDONLY)
            failed = call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", writes, opened), 0)
            os.close(opened)
            if failed:
                return False
        libc.prctl(_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        return call(_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)
