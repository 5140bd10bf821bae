"""Imports TensorFlow once, and forks for each run of a job that `client.py` asks for.

    python server.py SOCKET_NAME PROBE_ZIP [DIRECTORY]

With a directory, it keeps each run there, and answers the same request again with a copy. It ends
when its standard input does.
"""

import gc
import json
import os
import runpy
import select
import shutil
import signal
import socket
import sys
import traceback

import tensorflow as tf

PATIENCE_SECONDS = 120


def warm_up(probe):
    """Imports what TensorFlow would import on first use. Even a graph may start threads, which a
    fork would wait for in vain.
    """
    sys.path.insert(0, probe)
    __import__("harness_probe.recorder")
    _ = tf.layers.dense, tf.nn.rnn_cell.BasicLSTMCell, tf.keras.layers, tf.estimator.Estimator
    gc.disable()


def run(arguments, directory):
    """Runs `python ARGUMENTS` in a fork, and returns its exit status."""
    child = os.fork()
    if child:
        status = os.waitpid(child, 0)[1]
        return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
    try:
        signal.alarm(PATIENCE_SECONDS)
        log = os.open(os.path.join(directory, "output.txt"), os.O_WRONLY | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        # The client's overlay does not cover this process, which so needs one of its own.
        scratch = os.path.join(arguments[3], "fork")
        sys.modules["harness_probe.isolation"].preexec_fn(scratch, directory)()
        sys.argv = [*arguments[:3], scratch]
        runpy.run_path(arguments[0], run_name="__main__")
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def serve(name, probe, store=None):
    warm_up(probe)
    kept, listener = {}, socket.socket(socket.AF_UNIX)
    # A socket with a path would be hidden from the client, which starts under an overlay.
    listener.bind("\0" + name)
    listener.listen()
    print("ready", flush=True)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection, connection.makefile("rb") as request:
            arguments = request.read().decode().split("\0")
            settings = json.loads(arguments[2])
            directory, status = settings.pop("directory"), 0
            key = repr({**settings, "replayed": bool(settings["replayed"])})
            if key in kept:
                shutil.rmtree(directory)
                shutil.copytree(kept[key], directory)
            else:
                status = run(arguments, directory)
                if store and not status:
                    kept[key] = shutil.copytree(directory, os.path.join(store, str(len(kept))))
            connection.sendall(bytes([status]))


if __name__ == "__main__":
    serve(*sys.argv[1:])
