"""A contestant whose step is an all-reduce of BYTES bytes, and nothing else.

python -m benchmarks.contestants.bare_exchange BYTES [--fp16_allreduce]
"""

import os
import sys

from benchmarks.contestants.paced_harness import pin_to_core
from benchmarks.peers import turns
from harness.host import heap, launchers, process

# As large as a matrix of BERT-Base's feed-forward layers.
_TENSOR_BYTES = 4 * 768 * 3072


def main(size: int, float16: bool) -> None:
    """All-reduces `size` bytes of float32 in each step, compressed to float16 if asked."""
    pin_to_core(0)
    process.prepare()
    heap.keep_freed_memory()
    from harness.cluster import horovod_backend
    from harness.compat import tf

    horovod_backend.configure(os.environ, timeout=600, deterministic=False, cpu_flops=0)
    cluster = horovod_backend.HorovodCluster(launchers.detect(), timeout=600, adasum=False)
    config = tf.ConfigProto(inter_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True  # It would drop the work.
    with tf.Graph().as_default(), tf.Session(config=config) as session:
        lengths = [min(_TENSOR_BYTES, rest) // 4 for rest in range(size, 0, -_TENSOR_BYTES)]
        values = [tf.Variable(tf.random.uniform([length])) for length in lengths]
        exchange = tf.group(cluster.combine_gradients(values, "gradient", float16))
        session.run(tf.global_variables_initializer())
        turns.repeat(lambda: session.run(exchange))


if __name__ == "__main__":
    main(int(sys.argv[1]), "--fp16_allreduce" in sys.argv)
