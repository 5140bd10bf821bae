"""Times ResNet-50 v1.5 training on TensorFlow 1.15. Runs on Python 3.7, outside the project.

The network is `tf.contrib.slim`'s, whose blocks have their stride in the last unit. Here it is
in the 3x3 convolution of the first, as in NVIDIA's.
"""

import sys
from typing import Any

import tensorflow as tf
import turns  # type: ignore[import-not-found]  # It lies beside this script.


def resnet50(images: Any) -> Any:
    """Returns the logits of ResNet-50 v1.5, in training mode."""
    from tensorflow.contrib import slim
    from tensorflow.contrib.slim.nets import resnet_utils, resnet_v1

    def stage(number: int, count: int) -> Any:
        strides = [2 if number else 1] + [1] * (count - 1)
        widths = {"depth": 256 << number, "depth_bottleneck": 64 << number}
        units = [{**widths, "stride": stride} for stride in strides]
        return resnet_utils.Block(f"block{number}", resnet_v1.bottleneck, units)

    blocks = [stage(number, count) for number, count in enumerate((3, 4, 6, 3))]
    with slim.arg_scope(resnet_v1.resnet_arg_scope(batch_norm_decay=0.9)):
        logits, _ = resnet_v1.resnet_v1(images, blocks, num_classes=1001, is_training=True)
    return tf.reshape(logits, [-1, 1001])


def main() -> None:
    batch = int(sys.argv[1])
    images = tf.Variable(tf.random.normal([batch, 224, 224, 3]), trainable=False)
    tf.losses.sparse_softmax_cross_entropy(tf.range(batch), resnet50(images))
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        train_op = tf.train.MomentumOptimizer(0.001, 0.9).minimize(tf.losses.get_total_loss())
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        turns.repeat(lambda: session.run(train_op))


if __name__ == "__main__":
    main()
