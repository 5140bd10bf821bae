"""Which of a model's writes run with each micro-batch, and which are undone after it."""

import pytest
from tensorflow.python.ops import control_flow_util

from harness.compat import noting_static_shapes, tf
from harness.errors import InputError
from harness.training.plain.micro_batch_writes import MicroBatchWrites


class Model:
    """A graph with one weight, whose `gradient` stands for that of a whole update."""

    def __init__(self, is_resource):
        self._is_resource, self._untrained = is_resource, {}
        self.running_sums = []
        self.step = tf.train.create_global_step()
        self.batch = tf.placeholder(tf.float32, [])
        self.weight = tf.get_variable("weight", initializer=1.0, use_resource=is_resource)

    def state(self, name):
        options = {"initializer": 0.0, "trainable": False, "use_resource": self._is_resource}
        return self._untrained.setdefault(name, tf.get_variable(name, **options))

    def descend(self, factor=1.0):
        total = tf.identity(self.batch * self.weight * factor)
        self.sums, self.gradient = total.op, tf.identity(total)
        return self.weight.assign_sub(self.gradient)

    def add_to_a_running_sum(self, term):
        total = tf.get_variable("running_sum", initializer=0.0, use_resource=True)
        self.running_sums.append(total)
        self.sums = tf.group(self.sums, total.assign_add(term, read_value=False))

    def after_one_micro_batch(self, train_op, shapes=()):
        """The variables' values, and the names of those that are to be put back."""
        parts = ([self.batch], [self.gradient.op], self.sums, self.running_sums)
        untrained = list(self._untrained.values())
        writes = MicroBatchWrites(tf.group(train_op), *parts, untrained, dict(shapes))
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            session.run(writes.op, {self.batch: 3})
            values = session.run({"weight": self.weight, **self._untrained})
        return values, {variable.op.name for variable in writes.undone}


@pytest.fixture(params=[False, True], ids=["TF1 variables and branches", "those of TF2"])
def model(request, monkeypatch):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", request.param)
    with tf.Graph().as_default():
        yield Model(request.param)


def test_writes_from_the_batch_run_wherever_they_stand_and_no_others(model):
    beside, behind, branch, ticks, norm = map(model.state, ["beside", "behind", "if", "t", "norm"])
    writes = [beside.assign_add(model.batch), ticks.assign_add(1)]
    writes.append(tf.cond(model.batch > 0, lambda: branch.assign_add(1) + 0, lambda: 0.0))
    with tf.control_dependencies([model.descend()]):
        writes += [behind.assign(2 * model.batch), norm.assign(model.gradient * model.batch)]
    values, undone = model.after_one_micro_batch(writes)
    assert values == {"weight": 1, "beside": 3, "behind": 6, "if": 1, "t": 0, "norm": 0}
    assert not undone


def test_other_writes_that_the_gradient_waits_for_are_undone(model):
    u, average, total, count, mean = map(model.state, ["u", "average", "total", "count", "mean"])
    with tf.control_dependencies([total.assign_add(model.batch), count.assign_add(1)]):
        debiased = mean.assign(total.read_value() / count.read_value())
    first = [debiased, average.assign_add(model.weight), model.step.assign_add(1)]
    with tf.control_dependencies(first):
        train_op = model.descend(u.assign_add(1))
        model.add_to_a_running_sum(model.batch)
    assert model.after_one_micro_batch(train_op)[1] == {"u", "average", "global_step"}


def test_a_write_that_only_the_loss_waits_for_is_undone(model):
    train_op, loss = model.descend(), model.batch * model.state("target").assign_add(model.weight)
    model.add_to_a_running_sum(loss)
    assert model.after_one_micro_batch(train_op)[1] == {"target"}


def test_a_static_size_of_the_batch_is_counted_with_each_micro_batch(model):
    train_op = model.descend()
    measured = {"examples": model.batch, "weights": model.weight + 0, "slopes": model.gradient}
    with noting_static_shapes() as shapes:
        writes = [
            model.state(x).assign_add(tf.size(y, out_type=tf.float32)) for x, y in measured.items()
        ]
    values, _ = model.after_one_micro_batch([train_op, *writes], shapes)
    assert values == {"weight": 1, "examples": 1, "weights": 0, "slopes": 0}


def test_a_weight_that_is_set_from_the_batch_alone_is_refused(model):
    train_op = [model.descend(), model.weight.assign_add(model.batch)]
    with pytest.raises(InputError, match="sets weight from the batch"):
        model.after_one_micro_batch(train_op)
