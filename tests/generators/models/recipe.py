"""Chooses the parts of a generated model from a seed. It does not import TensorFlow."""

import random
from types import SimpleNamespace

STEPS, EVAL_STEPS, MICRO_BATCH, RANKS = 5, 7, 4, 2

# The choices for each part. A number after a colon is a choice's weight, which is otherwise 1.
PARTS = {
    "api": "tf1:3 compat_v1:2",
    "variables": "default:3 resource",
    "given_as": "model_fn:5 estimator",
    # The network.
    "encoder": """dense:4 conv:3 bag:2 partitioned max_norm sparse_lookup attention hash_table
        vocabulary_file hash_bucket feature_columns:2 lstm bidirectional:0.5 static_rnn:0.5
        keras_gru:0.5 while_loop scan tied""",
    "side_input": "none:3 dense bag pretrained hash_bucket",
    "layer": "layers:4 keras:2 by_hand:2 slim:2 weight_norm spectral_norm template",
    "norm": """none:6 batch_norm:3 keras_batch_norm slim_batch_norm slim_in_place renorm
        zero_debiased:0.5 by_hand by_moving_average:0.5 frozen layer_norm:2""",
    "activation": "tanh:2 relu:2 elu gelu prelu custom_gradient tf_function",
    "noise": "none:6 stateless_dropout:2 dropout gaussian:0.5",
    "regularizer": "none:3 collection:2 by_hand",
    "loss": """softmax:4 smoothed weighted summed sigmoid huber focal gradient_penalty adversarial
        meta_learning""",
    "state": """none:9 centers carried example_count loss_average debiased_mean training_metric
        mutable_table mask target_network odd_types""",
    # The train op.
    "optimizer": """sgd:2 momentum:2 nesterov adam:4 adagrad adadelta rmsprop centered_rmsprop ftrl
        proximal_adagrad keras_adam keras_sgd by_hand:2 loss_scaled""",
    "schedule": "constant:3 exponential piecewise warm_up cosine inverse_root fed assigned",
    "clipping": "none:3 global_norm:2 norm value",
    "gradients": """minimize:6 compute_gradients:6 tf_gradients:6 slim:2 two_optimizers:2 frozen:2
        multiplied:2 own_accumulation:2 tape:2 counted_twice noisy in_turn:0.5 inside_cond:0.5""",
    "updates": "before:3 grouped:2 state_last",
    "afterwards": "none:8 clip_weights decay_weights constraint",
    "average": "none:6 after:2 with_statistics in_update_ops",
    "averages_loaded_by": "saver:3 savers_collection custom_getter hook local_init_op nobody",
    # What surrounds them.
    "initialization": "none:6 init_fn init_feed_dict local_init_op from_checkpoint warm_start",
    "hook": """none:5 logging summaries saver stop_at_step nan_check feed feed_with_default
        step_counter""",
    "metrics": "accuracy:2 binary per_class top_k regression keras maximum streaming_concat",
    "validation": "no:3 yes",
    "eval_length": "whole:3 limited",
    "serving": "none raw parsing",
    # The input.
    "source": "slices:4 tfrecords:3 text:2 generator py_func numpy_input_fn:0.5",
    "order": "fixed:3 shuffle:3 shuffle_across_epochs unseeded_shuffle python_shuffle",
    "mapping": "none:4 parallel cached filtered augmented",
    "batching": "batch:3 drop_remainder padded",
    "labels": "tensor:3 dictionary among_features",
    "length": "endless:5 ends_early",
    "sharding": "none:6 input_context:2 horovod",
    "returns": "dataset:6 one_shot_iterator",
    # How the runs are split up.
    "accumulation": "1 2:4 3",
    "resumed_at": "1 2:2 3:2",
    "one_rank_resumes": "no:3 yes",
}

_BATCH_NORMS = (
    *("batch_norm", "keras_batch_norm", "slim_batch_norm", "slim_in_place", "renorm"),
    *("zero_debiased", "by_hand", "by_moving_average"),
)
_BATCH_STATES = ("centers", "carried", "example_count", "loss_average", "debiased_mean")
_WRITES_WITHOUT_BATCH = {
    "layer": ["spectral_norm"],
    "norm": ["zero_debiased"],
    "state": ["debiased_mean", "training_metric", "target_network", "odd_types"],
    "optimizer": ["adam", "keras_adam"],
    "average": ["in_update_ops"],
}
_TAPED = ("dense", "conv", "bag", "max_norm", "attention", "hash_bucket", "tied")
TEXT_ENCODERS = ("hash_table", "vocabulary_file", "hash_bucket", "feature_columns")


class Recipe(SimpleNamespace):
    """One choice for each of `PARTS`, and the `seed`."""

    @property
    def micro_batches(self):
        """How many make one update on two ranks."""
        return RANKS * int(self.accumulation)

    @property
    def batch(self):
        """The examples in one update, however it is split up."""
        return MICRO_BATCH * self.micro_batches

    @property
    def depends_on_batching(self):
        """Whether several small batches rightly give another result than one large batch."""
        return (
            self.norm in _BATCH_NORMS
            or self.state in (*_BATCH_STATES, "training_metric")
            or self.loss in ("weighted", "summed", "meta_learning")
            or self.noise in ("dropout", "gaussian")
        )

    @property
    def has_unknown_order(self):
        return self.order in ("unseeded_shuffle", "python_shuffle")

    @property
    def reads_text(self):
        return self.encoder in TEXT_ENCODERS or self.side_input in TEXT_ENCODERS


def draw(seed, **fixed):
    """The recipe of a seed, with the `fixed` parts in place of those that it would draw."""
    chosen = {part: _choose(f"{seed} {part}", choices) for part, choices in PARTS.items()}
    recipe = Recipe(seed=seed, **{**chosen, **fixed})
    _make_consistent(recipe)
    return recipe


def simplest():
    """The first choice of each part."""
    return {part: choices.split()[0].partition(":")[0] for part, choices in PARTS.items()}


def _choose(key, choices):
    """Each part has its own stream, so that a new choice leaves a seed's other parts alone."""
    names, _, weights = zip(*(choice.partition(":") for choice in choices.split()), strict=True)
    return random.Random(key).choices(names, [float(weight or 1) for weight in weights])[0]


def _make_consistent(recipe):
    """Leaves out what the plain Estimator cannot run, or has no single answer for."""
    if recipe.noise in ("dropout", "gaussian") or recipe.norm in (
        "zero_debiased",
        "by_moving_average",
    ):
        # These keep state for each op, so two towers cannot stand for two runs of one op.
        recipe.accumulation = "1"
    if recipe.has_unknown_order and (recipe.depends_on_batching or recipe.sharding != "none"):
        recipe.order = "shuffle"
    looks_up_once = recipe.encoder in ("sparse_lookup", "feature_columns")
    if looks_up_once and (recipe.sharding == "horovod" or recipe.depends_on_batching):
        # Towers and Horovod's own optimizer repeat a row of the gradient, where one lookup has it
        # once. Its norm then has two answers.
        recipe.clipping = recipe.clipping if recipe.clipping == "none" else "value"
        recipe.gradients = "compute_gradients" if recipe.gradients == "slim" else recipe.gradients
    if recipe.mapping == "augmented" and (recipe.has_unknown_order or recipe.sharding != "none"):
        recipe.mapping = "parallel"
    if recipe.source == "numpy_input_fn":
        recipe.order, recipe.mapping, recipe.batching = "fixed", "none", "batch"
        recipe.sharding, recipe.returns = "none", "dataset"
    if any(getattr(recipe, part) in choices for part, choices in _WRITES_WITHOUT_BATCH.items()):
        # Estimator may or may not make such a write in the run that finds the input at its end.
        recipe.length = "endless"
    if recipe.batching == "padded" and recipe.encoder == "static_rnn":
        recipe.batching = "batch"
    if recipe.mapping == "augmented":
        recipe.returns = "dataset"  # A one-shot iterator cannot hold stateful ops.
    if recipe.initialization == "warm_start":
        # Whether an average would begin at the random or at the loaded weights is a race.
        recipe.given_as, recipe.average = "estimator", "none"
    if recipe.initialization != "none":
        recipe.side_input = "pretrained"
    if recipe.reads_text and recipe.serving == "none":
        recipe.serving = "raw"
    if recipe.average == "none" or recipe.encoder == "partitioned":
        recipe.averages_loaded_by = "nobody"
    only_applies = recipe.optimizer in ("keras_adam", "keras_sgd", "by_hand")
    if only_applies and recipe.gradients in ("minimize", "compute_gradients", "slim"):
        recipe.gradients = "tf_gradients"
    if recipe.optimizer.startswith("keras"):
        recipe.variables = "resource"
    if recipe.optimizer == "loss_scaled":
        recipe.gradients = "minimize" if recipe.gradients == "minimize" else "compute_gradients"
    if recipe.gradients == "tape" and (recipe.api == "tf1" or recipe.encoder not in _TAPED):
        recipe.gradients = "tf_gradients"
    if recipe.gradients == "counted_twice":
        recipe.resumed_at = "2"
    if recipe.gradients == "minimize" and recipe.clipping != "none":
        recipe.gradients = "compute_gradients"
