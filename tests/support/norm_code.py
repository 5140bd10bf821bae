"""Users' models whose updates take norms, of weights that are large enough for XLA to autotune."""

from harness import modeling as hm
from harness.modeling import estimator, tf
from harness.optim.optimizers import Lars

WIDTH = 256
# With weight decay, XLA fuses LAMB's two norms into one kernel, which it does not autotune.
OPTIMIZERS = {"lamb": hm.Lamb(lambda name: 0.0), "lars": Lars(0.9, 1e-4, lambda name: False)}


def _loss(x):
    # XLA autotunes each shape of reduction once, so every weight has another.
    weights = [tf.get_variable(f"weight_{size}", [size]) for size in range(8, 136, 8)]
    x = tf.tanh(x * tf.reduce_sum(tf.concat(weights, 0) ** 2))
    return tf.reduce_mean(x @ tf.get_variable("last", [WIDTH, 1]))


def _plan(flags, ranks):
    def model_fn(features, labels, mode, params):
        loss = _loss(tf.tile(features["point"], [1, WIDTH // 2]))
        recipe = hm.Recipe(OPTIMIZERS[flags.optimizer], lambda step: tf.constant(0.1), flags.clip)
        train_op = params["context"].train_op.minimize(loss, recipe)
        return estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    schema = hm.Schema((hm.Feature("point", "float", hm.Bound(2)),))
    train = hm.Input(hm.FilePatterns("--train_files", flags.train_files), schema, 8)
    return hm.Job(model_fn_builder=lambda: model_fn, train=train)


def _define_flags(flags):
    flags.text("train_files", None, "Records.")
    flags.text("eval_files", None, "Not read.")
    flags.choice("optimizer", "lars", list(OPTIMIZERS), "The optimizer.")
    flags.number("clip", None, "The largest norm of the gradients.")


MODEL = hm.Model("norms", _plan, define_flags=_define_flags)


def whitened(features, labels, mode):
    """Its update clips, adds sparse rows, and multiplies matrices."""
    table, kernel = tf.get_variable("table", [50, 4]), tf.get_variable("kernel", [4, 2])
    logits = tf.reduce_sum(tf.gather(table, features["ids"]), 1) @ kernel
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    rows, gradient = tf.clip_by_global_norm(tf.gradients(loss, [table, kernel]), 1.0)[0]
    pairs = [(rows, table), (gradient @ tf.matmul(gradient, gradient, True, name="gram"), kernel)]
    train_op = tf.train.GradientDescentOptimizer(0.1).apply_gradients(pairs)
    return estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
