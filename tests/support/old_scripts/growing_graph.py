"""Builds loops on the global step while two threads run the graph, as TensorFlow 1.15 allows."""

import json
import sys
import threading

import tensorflow as tf

sys.setswitchinterval(1e-5)
step, rows = tf.train.get_or_create_global_step(), tf.placeholder(tf.float32, [None, 2, 2, 1])
pooled = tf.nn.max_pool2d(rows, 2, 2, "VALID")
session, is_built, errors = tf.Session(), threading.Event(), []
session.run(step.initializer)


def run(batch):
    try:
        while not is_built.wait(1e-4):
            session.run(pooled, {rows: batch})
    except Exception as error:
        errors.append(repr(error))


batches = session.run([tf.ones([size, 2, 2, 1]) for size in (0, 1)])
threads = [threading.Thread(target=run, args=[batch]) for batch in batches]
for thread in threads:
    thread.start()
totals = []
for last in range(40):
    start = tf.cast(tf.identity(step), tf.int32)
    totals.append(tf.while_loop(lambda x, last=last: x < last, lambda x: x + 1, [start]))
is_built.set()
for thread in threads:
    thread.join()
print("found", json.dumps({"errors": errors, "totals": list(map(int, session.run(totals)))}))
