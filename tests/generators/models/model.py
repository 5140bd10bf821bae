"""The `model_fn` and the other functions that a generated job gives to harness.train.

They are ordinary Estimator code, and find their recipe in `params`.
"""

import json
import os

import tensorflow.compat.v1 as tf

from tests.generators.models import inputs, optimization
from tests.generators.models.inputs import CLASSES, PRETRAINED
from tests.generators.models.network import Network
from tests.generators.models.recipe import STEPS, Recipe

Spec, Modes = tf.estimator.EstimatorSpec, tf.estimator.ModeKeys


def train_input(params):
    return inputs.train_input(params)


def eval_input(params):
    return inputs.eval_input(params)


def sharded_input(params, input_context):
    return inputs.train_input(params, input_context)


def serving_input(params):
    recipe = Recipe(**params["recipe"])
    layout = {name: inputs.LAYOUT[name] for name in inputs.feature_names(recipe)}
    if recipe.serving == "parsing":
        return tf.estimator.export.build_parsing_serving_input_receiver_fn(layout)()
    fed = {name: tf.placeholder(x.dtype, [None, *x.shape], name) for name, x in layout.items()}
    return tf.estimator.export.ServingInputReceiver(fed, fed)


def model_fn(features, labels, mode, params, config):
    return build(Network(params, mode), features, labels, mode, config)


def make_estimator(params, function=model_fn, config=None):
    warm_start = None
    if params["recipe"]["initialization"] == "warm_start":
        warm_start = tf.estimator.WarmStartSettings(f"{params['data']}/pretrained", "pretrained")
    return tf.estimator.Estimator(function, None, config, params, warm_start)


def __getattr__(name):
    """`--model` can name an Estimator, which has its params already."""
    if name != "estimator":
        raise AttributeError(name)
    return make_estimator(json.loads(os.environ["GENERATED_PARAMS"]))


def build(net, features, labels, mode, config, wrap=lambda optimizer: optimizer):
    """The `EstimatorSpec` of a network. `wrap` is applied to its optimizer."""
    if net.recipe.variables == "resource":
        tf.get_variable_scope().set_use_resource(True)
    labels = labels["label"] if isinstance(labels, dict) else features.pop("label", labels)
    if mode == Modes.TRAIN:
        return _training_spec(net, features, labels, config, wrap)
    recipe = net.recipe
    getter = _average_getter if recipe.averages_loaded_by == "custom_getter" else None
    with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE, custom_getter=getter):
        if mode == Modes.PREDICT:
            logits = net.logits(net.hidden(features), features)
        else:
            loss = net.loss(features, labels) + net.regularization()
            metrics = _metrics(recipe.metrics, labels, net.last_logits)
    scaffold, hooks = _loading_averages(recipe)
    if mode == Modes.PREDICT:
        predictions = {"logits": logits, "probabilities": tf.nn.softmax(logits)}
        return Spec(mode, predictions, scaffold=scaffold)
    return Spec(mode, None, loss, None, metrics, scaffold=scaffold, evaluation_hooks=hooks)


def _training_spec(net, features, labels, config, wrap):
    recipe = net.recipe

    def loss_fn():
        with tf.variable_scope(tf.get_variable_scope(), reuse=tf.AUTO_REUSE):
            loss = net.loss(features, labels)
        if recipe.hook in ("feed", "feed_with_default"):
            has_default = recipe.hook == "feed_with_default"
            weight = (
                tf.placeholder_with_default(1.0, []) if has_default else tf.placeholder("float")
            )
            net.feeds[weight] = lambda step: 0.5 + 0.2 * step
            loss *= tf.reshape(weight, [])
        if recipe.initialization == "from_checkpoint":
            tf.train.init_from_checkpoint(f"{net.data}/pretrained", {"pretrained": "pretrained"})
        return loss + net.regularization()

    train = optimization.TrainOp(net, loss_fn, wrap)
    if recipe.hook == "summaries":
        tf.summary.histogram("logits", net.last_logits)
    scaffold = _training_scaffold(net)
    hooks = _hooks(recipe, train.loss, config.model_dir, scaffold)
    if net.feeds or train.assigned_rate is not None:
        hooks.append(_ScheduleHook(net.feeds, train.assigned_rate))
    return Spec(Modes.TRAIN, None, train.loss, train.op, training_hooks=hooks, scaffold=scaffold)


def _training_scaffold(net):
    kind = net.recipe.initialization
    if kind not in ("init_fn", "init_feed_dict", "local_init_op"):
        return None
    if kind == "local_init_op":
        ops = tf.group(tf.local_variables_initializer(), tf.tables_initializer())
        return tf.train.Scaffold(local_init_op=ops, saver=tf.train.Saver(max_to_keep=3))
    given = tf.placeholder(tf.float32, PRETRAINED.shape)
    if kind == "init_fn":
        load = tf.assign(net.pretrained, given)
        return tf.train.Scaffold(init_fn=lambda _, session: session.run(load, {given: PRETRAINED}))
    with tf.control_dependencies([tf.global_variables_initializer()]):
        load = tf.assign(net.pretrained, given)
    return tf.train.Scaffold(init_op=load, init_feed_dict={given: PRETRAINED})


def _hooks(recipe, loss, directory, scaffold):
    makers = {
        "logging": lambda: tf.train.LoggingTensorHook({"loss": loss}, every_n_iter=2),
        "summaries": lambda: tf.train.SummarySaverHook(
            2, output_dir=f"{directory}/own", summary_op=tf.summary.scalar("own_loss", loss)
        ),
        "saver": lambda: tf.train.CheckpointSaverHook(
            directory, save_steps=int(recipe.resumed_at), scaffold=scaffold
        ),
        "stop_at_step": lambda: tf.train.StopAtStepHook(last_step=STEPS - 1),
        "nan_check": lambda: tf.train.NanTensorHook(loss),
        "step_counter": lambda: tf.train.StepCounterHook(2, output_dir=f"{directory}/own"),
    }
    return [makers[recipe.hook]()] if recipe.hook in makers else []


class _ScheduleHook(tf.train.SessionRunHook):
    """Feeds placeholders by the global step, and lowers a learning rate that is a variable."""

    def __init__(self, feeds, rate):
        self._feeds, self._rate = feeds, rate

    def begin(self):
        self._step = tf.train.get_global_step()
        self._lower = [] if self._rate is None else self._rate.assign(self._rate * 0.7)

    def before_run(self, run_context):
        step = run_context.session.run(self._step)
        run_context.session.run(self._lower)
        return tf.train.SessionRunArgs([], {x: value(step) for x, value in self._feeds.items()})


class _RunFirstHook(tf.train.SessionRunHook):
    def __init__(self, op):
        self._op = op

    def after_create_session(self, session, coord):
        session.run(self._op)


def _average_getter(getter, name, *arguments, **options):
    if options.get("trainable") is not False:
        name += "/ExponentialMovingAverage"
    return getter(name, *arguments, **options)


def _loading_averages(recipe):
    """The Scaffold and the hooks through which the model is evaluated with its moving averages."""
    kind = recipe.averages_loaded_by
    if kind in ("nobody", "custom_getter"):
        return None, []
    averages, variables = optimization.averages(recipe), optimization.averaged(recipe)
    if kind in ("hook", "local_init_op"):
        averages.apply(variables)
        load = tf.group([x.assign(averages.average(x)) for x in variables])
        if kind == "hook":
            return None, [_RunFirstHook(load)]
        usual = tf.train.Scaffold.default_local_init_op()
        return tf.train.Scaffold(local_init_op=tf.group(usual, load)), []
    tables = {table.name: table for table in tf.get_collection(tf.GraphKeys.SAVEABLE_OBJECTS)}
    saver = tf.train.Saver({**averages.variables_to_restore(variables), **tables})
    if kind == "savers_collection":
        tf.add_to_collection(tf.GraphKeys.SAVERS, saver)
        return None, []
    return tf.train.Scaffold(saver=saver), []


def _metrics(kind, labels, logits):
    api, guesses, scores = tf.metrics, tf.argmax(logits, 1), tf.nn.softmax(logits)
    is_first, first_score = tf.equal(labels, 0), scores[:, 0]
    if kind == "accuracy":
        return {"accuracy": api.accuracy(labels, guesses), "score": api.mean(first_score)}
    if kind == "binary":
        return {
            "auc": api.auc(is_first, first_score, num_thresholds=9),
            "recall": api.recall(is_first, first_score > 0.3),
        }
    if kind == "per_class":
        return {
            "iou": api.mean_iou(labels, guesses, CLASSES),
            "per_class": api.mean_per_class_accuracy(labels, guesses, CLASSES),
        }
    if kind == "top_k":
        return {"in_top_two": api.mean(tf.to_float(tf.nn.in_top_k(logits, labels, 2)))}
    if kind == "regression":
        return {"rmse": api.root_mean_squared_error(tf.to_float(is_first), first_score)}
    if kind == "keras":
        metric = tf.keras.metrics.SparseCategoricalCrossentropy()
        metric.update_state(labels, scores)
        return {"entropy": metric}
    local = [tf.GraphKeys.LOCAL_VARIABLES]
    if kind == "maximum":
        most = tf.Variable(0.0, trainable=False, collections=local, name="most")
        return {"most": (most.value(), most.assign(tf.maximum(most, tf.reduce_max(first_score))))}
    options = {"collections": local, "shape": [None], "use_resource": True, "name": "all_scores"}
    kept = tf.Variable(tf.zeros([0]), trainable=False, **options)
    median = tf.sort(kept)[tf.size(kept) // 2]
    return {"median": (median, kept.assign(tf.concat([kept, first_score], 0)))}
