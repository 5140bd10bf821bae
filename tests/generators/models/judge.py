"""Trains a recipe with a plain Estimator, and compares what harness wrote with the result.

It runs as a process of its own, which calls nothing of harness. Its argument is the directory of a
seed, where it lists the differences in `differences.json`.
"""

import functools
import json
import sys
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

from tests.generators.models import inputs, model, towers
from tests.generators.models.recipe import EVAL_STEPS, STEPS, Recipe

# As a share of a tensor's largest value. Sums in another order differ by about a hundredth of it.
_TOLERANCE, _NEGLIGIBLE = 2e-4, 2e-6
_PROBED = np.arange(inputs.TRAINING_ROWS - 3, inputs.TRAINING_ROWS + 4)


class _Reference:
    """A finished run of the plain Estimator."""

    def __init__(self, model_fn, params, directory):
        self._recipe = recipe = Recipe(**params["recipe"])
        config = tf.estimator.RunConfig(
            model_dir=str(directory),
            tf_random_seed=recipe.seed,
            save_summary_steps=None,
            save_checkpoints_steps=int(recipe.resumed_at) if recipe.validation == "yes" else STEPS,
            keep_checkpoint_max=None,
            session_config=tf.ConfigProto(
                intra_op_parallelism_threads=1, inter_op_parallelism_threads=1
            ),
        )
        self._directory, self._estimator = directory, model.make_estimator(params, model_fn, config)
        self._estimator.train(model.train_input, max_steps=STEPS)
        self.tensors, self.metrics = _tensors(directory), self._evaluate()
        self.validation = {}
        if recipe.validation == "yes":
            self._validate()

    def _evaluate(self, checkpoint=None):
        steps = EVAL_STEPS if self._recipe.eval_length == "limited" else None
        return self._estimator.evaluate(model.eval_input, steps, checkpoint_path=checkpoint)

    def _validate(self):
        early = self._directory / f"model.ckpt-{self._recipe.resumed_at}"
        if early.with_name(f"{early.name}.index").exists():  # The model's Saver may keep few.
            self.validation = self._evaluate(str(early))
            del self.validation["global_step"]

    def predictions(self):
        if self._recipe.serving != "none":
            serving_input = functools.partial(model.serving_input, self._estimator.params)
            self._estimator.export_saved_model(str(self._directory / "export"), serving_input)
            return _run_saved_model(self._directory / "export")
        features = {x: inputs.EXAMPLES[x][_PROBED] for x in inputs.feature_names(self._recipe)}
        batches = self._estimator.predict(
            lambda: tf.data.Dataset.from_tensors(features), yield_single_examples=False
        )
        return next(batches)


def judge(directory):
    """Yields a sentence for each difference in the stages that harness finished."""
    params, finished = (json.loads((directory / x).read_text()) for x in ("params", "finished"))
    recipe = Recipe(**params["recipe"])
    if recipe.api == "tf1":
        tf.disable_v2_behavior()
    whole = _Reference(model.model_fn, params, directory / "plain")
    if "one_rank" in finished:
        yield from _compare_run(directory / "one_rank", whole, whole.tensors, recipe)
        wanted = whole.predictions()
        yield from _compare("SavedModel", _run_saved_model(directory / "export"), wanted)
        if "freeze" in finished:
            yield from _compare("frozen graph", _run_frozen(directory / "frozen.pb"), wanted)
    if "two_ranks" in finished:
        reference = whole
        if recipe.depends_on_batching:
            reference = _Reference(towers.model_fn, params, directory / "towers")
        yield from _compare_run(directory / "two_ranks", reference, whole.tensors, recipe)


def _compare_run(run, reference, names, recipe):
    wanted = {name: reference.tensors[name] for name in names}
    yield from _compare(f"{run.name} checkpoint", _tensors(run), wanted)
    lines = (run / "eval_results.txt").read_text().splitlines()
    results = {name: float(value) for name, value in (line.split(" = ") for line in lines)}
    yield from _compare(f"{run.name} evaluation", results, reference.metrics)
    records = [json.loads(line[5:]) for line in (run / "dllog.json").read_text().splitlines()]
    validated = {
        name.removeprefix("eval_"): value
        for record in records
        if np.ravel(record.get("step", []))[-1:].tolist() == [int(recipe.resumed_at)]
        for name, value in record["data"].items()
    }
    yield from _compare(f"{run.name} validation", validated, reference.validation)


def _compare(what, found, wanted):
    for name, value in sorted(wanted.items()):
        if name not in found or np.shape(found[name]) != np.shape(value):
            yield f"{what}: {name} is missing, or has another shape"
            continue
        value = np.asarray(value, float)
        size = np.abs(value, where=np.isfinite(value), out=np.zeros(np.shape(value))).max(initial=0)
        if not np.allclose(found[name], value, rtol=0, atol=_TOLERANCE * size + _NEGLIGIBLE):
            with np.errstate(invalid="ignore"):
                error = np.max(np.abs(found[name] - value))
            yield f"{what}: {name} is off by {error:.2g} of {size:.2g}"


def _tensors(directory):
    reader = tf.train.load_checkpoint(str(directory))
    types = reader.get_variable_to_dtype_map()
    tensors = {name: reader.get_tensor(name) for name in types if types[name] != tf.string}
    # Where a hash table keeps an entry depends on the order of insertion.
    for name in [name for name in tensors if name.endswith("-keys")]:
        keys, values = tensors.pop(name), tensors.pop(name.removesuffix("keys") + "values")
        tensors[name] = np.zeros(inputs.ROWS + 1)
        tensors[name][keys[keys > 0]] = 1 + values[keys > 0]
    return tensors


def _probe(key):
    if key in inputs.EXAMPLES:
        return inputs.EXAMPLES[key][_PROBED]
    return [inputs.serialized(row) for row in _PROBED]


def _run_saved_model(exports):
    (path,) = exports.iterdir()
    with tf.Graph().as_default(), tf.Session() as session:
        ends = tf.saved_model.load(session, ["serve"], str(path)).signature_def["serving_default"]
        feeds = {end.name: _probe(key) for key, end in ends.inputs.items()}
        return session.run({key: end.name for key, end in ends.outputs.items()}, feeds)


def _run_frozen(path):
    ends = json.loads(Path(f"{path}.json").read_text())
    with tf.Graph().as_default(), tf.Session() as session:
        tf.import_graph_def(tf.GraphDef.FromString(path.read_bytes()), name="")
        feeds = {_tensor_name(end): _probe(end["key"]) for end in ends["inputs"]}
        return session.run({end["key"]: _tensor_name(end) for end in ends["outputs"]}, feeds)


def _tensor_name(end):
    return end["name"] if ":" in end["name"] else f"{end['name']}:0"


if __name__ == "__main__":
    place = Path(sys.argv[1])
    (place / "differences.json").write_text(json.dumps(list(judge(place))))
