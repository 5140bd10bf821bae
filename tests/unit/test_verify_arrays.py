"""The sketches, nudges and pairing of harness.verify, and its statistics on simulated draws."""

import collections
import types

import numpy as np
import pytest

from harness.verify.job import first_values, inputs
from harness.verify.probe import arrays, pairing
from harness.verify.probe.batches import Batches
from harness.verify.probe.notes import Notes

# Below, at and above the size of a sketch, and of the blocks in which arrays are read.
SIZES = [1, 7, 1021, 1022, 5000, 65344, 65345, 200_003]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("size", SIZES)
def test_a_sketch_is_linear(rng, size):
    a, b = rng.normal(size=(2, size))
    mixed = 3 * arrays.sketch(a)[0] - arrays.sketch(b)[0]
    np.testing.assert_allclose(arrays.sketch(3 * a - b)[0], mixed, atol=1e-10)


@pytest.mark.parametrize("size", SIZES)
def test_a_sketch_keeps_norms_also_of_regular_arrays(rng, size):
    places = np.arange(size)
    kinds = [rng.normal(size=size), np.ones(size), places + 1.0, (-1.0) ** places, places % 64 == 0]
    for array in kinds:
        ratio = np.linalg.norm(arrays.sketch(array)[0]) / np.linalg.norm(array)
        assert ratio == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("size", SIZES)
def test_a_sketch_sees_any_one_changed_value(rng, size):
    array = rng.normal(size=size)
    before = arrays.sketch(array)[0]
    for place in {0, size - 1, *rng.integers(size, size=10)}:
        changed = array.copy()
        changed[place] += 1e-6
        assert np.linalg.norm(arrays.sketch(changed)[0] - before) == pytest.approx(1e-6, rel=1e-6)


def test_a_sketch_counts_values_that_are_not_finite_and_leaves_them_out(rng):
    array = rng.normal(size=70_000)
    array[[3, 500, 69_999]] = np.nan, np.inf, -np.inf
    sketch, count = arrays.sketch(array)
    assert count == 3 and np.isnan(array[3])
    np.testing.assert_array_equal(sketch, arrays.sketch(np.where(np.isfinite(array), array, 0))[0])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("units", [1, 16])
def test_a_nudge_moves_each_value_by_exactly_that_many_units(rng, dtype, units):
    array = (rng.choice([-1, 1], 70_000) * 2 ** rng.uniform(-10, 10, 70_000)).astype(dtype)
    array = array.reshape(100, -1).T
    above, below, original = array, array, array.copy()
    for _ in range(units):
        above, below = np.nextafter(above, dtype(np.inf)), np.nextafter(below, dtype(-np.inf))
    moved = arrays.nudged(array, units, key=5)
    assert moved.dtype == dtype and np.array_equal(array, original)
    assert np.all((moved == above) | (moved == below))
    assert np.mean(moved == above) == pytest.approx(0.5, abs=0.01)
    opposite = arrays.nudged(array, -units, key=5)
    np.testing.assert_array_equal(opposite, np.where(moved == above, below, above))
    assert np.mean(arrays.nudged(array, units, key=6) == moved) == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("units", [1, 16, -16])
def test_a_nudge_spares_zeros_infinities_and_nan_and_makes_none(dtype, units):
    limits = np.finfo(dtype)
    edges = [0, np.inf, np.nan, limits.max, limits.smallest_subnormal]
    array = np.tile(np.array(edges + [-x for x in edges], dtype), 20)
    assert arrays.nudged(array, units, key=1).tobytes() == array.tobytes()


def test_a_fingerprint_knows_a_draw_at_any_scale_and_in_any_shape(rng):
    draws = rng.normal(size=(1000, 24))
    prints = [arrays.draw_fingerprint(x) for x in draws]
    assert len(set(prints)) == len(draws) and all(prints)
    assert prints == [arrays.draw_fingerprint(0.02 * x[:16].reshape(4, 4) + 1) for x in draws]
    assert not any(map(arrays.draw_fingerprint, (np.ones(50), draws[0] > 0, draws[0, :15])))


def pairs_of(own, recorded, **options):
    """Pairs items that are written as NAME=SHAPE."""
    items = (
        {i: dict(zip(("name", "shape"), x.split("="), strict=True)) for i, x in enumerate(side)}
        for side in (own, recorded)
    )
    kinds = [lambda x: (x["shape"], pairing.stem(x["name"])), lambda x: x["shape"] or None]
    return pairing.pair(*items, kinds, **options)


def test_equal_names_pair_in_any_order_also_if_one_side_lacks_some(rng):
    for _ in range(300):
        names = [f"layer_{i}/kernel={rng.integers(3)}" for i in range(rng.integers(1, 12))]
        order = rng.permutation(len(names))[: rng.integers(1, len(names) + 1)].tolist()
        assert pairs_of([names[i] for i in order], names) == dict(enumerate(order))


def test_layers_that_are_numbered_otherwise_pair_in_their_order(rng):
    for _ in range(300):
        count = rng.integers(1, 12)
        own, recorded = (
            [f"dense_{i + first}/{x}=4" for i in range(count) for x in ("kernel", "bias")]
            for first in (0, 1)
        )
        assert pairs_of(own, recorded) == {i: i for i in range(2 * count)}


def test_pairing_does_not_guess():
    assert pairs_of(["a/w=4"], ["b/w=4", "c/w=4"]) == {}
    assert pairs_of(["a/w=4"], ["a/w=5"]) == {}
    assert pairs_of(["a/m="], ["a/v="]) == {}
    # While more may come, an equal name may be that of the next layer.
    assert pairs_of(["d_1/w=4"], ["d/w=4", "d_1/w=4"], is_complete=False) == {0: 0}


def test_no_item_is_paired_twice_or_with_another_shape(rng):
    paired = 0
    for _ in range(500):
        own, recorded = (
            [f"{x % 4}/{'wb'[x // 4]}={rng.integers(2)}" for x in rng.permutation(8)[:count]]
            for count in rng.integers(9, size=2)
        )
        pairs = pairs_of(own, recorded)
        assert len(set(pairs.values())) == len(pairs)
        assert all(own[a][-1] == recorded[b][-1] for a, b in pairs.items())
        paired += len(pairs)
    assert paired > 500


def truncated(rng, size):
    values = rng.normal(size=2 * size + 20)
    return values[abs(values) < 2][:size] / 0.8796


INITIALIZERS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "truncated": truncated,
    "uniform": lambda rng, size: rng.uniform(-(3**0.5), 3**0.5, size),
    "near_one": lambda rng, size: rng.normal(1, 0.02, size),
    "log_normal": lambda rng, size: rng.lognormal(size=size),
    "exponential": lambda rng, size: rng.exponential(size=size),
    "unit_norm": lambda rng, size: (x := rng.normal(size=size)) / np.linalg.norm(x),
    "signs": lambda rng, size: rng.choice([-1.0, 1.0], size),
    "mask": lambda rng, size: rng.random(size) < 0.2,
    "sparse_mask": lambda rng, size: rng.random(size) < 0.01,
    "pruned": lambda rng, size: rng.normal(size=size) * (rng.random(size) < 0.1),
    "one_number": lambda rng, size: np.full(size, rng.normal()),
}

# Below these sizes, two draws are often alike by chance, and so are taken for a constant.
SMALLEST_SIZES = {"signs": 16, "mask": 16, "sparse_mask": 1000, "pruned": 100}


def first_value_alarms(rng, theirs, ours, size, cases, mark=0.999):
    """Returns the share of simulated variables whose first values are said to differ."""

    def history(draw, scale=1.0):
        drawn = (scale * draw(rng, size).astype(np.float32) for _ in range(cases))
        return types.SimpleNamespace(
            variables=[
                {**arrays.describe(x), "name": "w", "fingerprint": arrays.draw_fingerprint(x)}
                for x in drawn
            ],
            index_of={i: i for i in range(cases)},
            start=lambda index: np.zeros(1),
        )

    # The run that measures noise scales its draws, to show that they are draws.
    runs = {"reference": history(theirs), "noise": history(theirs, mark), "ours": history(ours)}
    return len(first_values.differences(types.SimpleNamespace(**runs))) / cases


@pytest.mark.parametrize("kind", INITIALIZERS)
def test_draws_of_one_initializer_raise_no_alarm(rng, kind):
    draw, sizes = INITIALIZERS[kind], (1, 2, 3, 10, 16, 32, 100, 1000)
    alarms = {
        x: first_value_alarms(rng, draw, draw, x, cases=100)
        for x in sizes
        if x >= SMALLEST_SIZES.get(kind, 1)
    }
    assert not any(alarms.values()), alarms


def scaled(kind, factor):
    return lambda rng, size: factor * INITIALIZERS[kind](rng, size)


@pytest.mark.parametrize(
    "theirs, ours, size",
    [
        ("normal", scaled("normal", 0), 2),
        ("normal", scaled("normal", 10), 32),
        ("normal", scaled("normal", 2), 256),
        ("truncated", scaled("truncated", 2**0.5), 1000),
        ("truncated", scaled("truncated", 0.8796), 5000),
        ("uniform", scaled("uniform", 1.05), 20_000),
        ("truncated", INITIALIZERS["uniform"], 3000),
        ("normal", INITIALIZERS["uniform"], 4000),
        ("normal", INITIALIZERS["truncated"], 20_000),
        ("near_one", scaled("normal", 0.02), 16),
        ("mask", INITIALIZERS["sparse_mask"], 400),
        ("mask", scaled("mask", 1.25), 100),
    ],
)
def test_another_initializer_is_noticed(rng, theirs, ours, size):
    assert first_value_alarms(rng, INITIALIZERS[theirs], ours, size, cases=40) >= 0.9


class _MemoryNotes(Notes):
    def __init__(self):
        super().__init__("")
        self._arrays = []

    def save(self, array):
        self._arrays.append(array)
        return len(self._arrays) - 1

    def load(self, number, is_text=False):
        return self._arrays[number]


def input_findings(theirs, ours, again=None, source="feeds"):
    """Records and replays lists of batches, each a tuple of arrays. Returns how they differ."""
    notes = {}
    for name, batches in {"reference": theirs, "ours": ours, "noise": again or []}.items():
        notes[name] = _MemoryNotes()
        exchanger = Batches(notes[name], None if name == "reference" else notes["reference"])
        for batch in batches:
            notes[name].data["updates"].append({})
            exchanger.exchange(source, [f"input_{i}" for i in range(len(batch))], batch)
    runs = types.SimpleNamespace(**{x: types.SimpleNamespace(notes=y) for x, y in notes.items()})
    return [text for x in inputs.paired(runs) if (text := x.difference())]


def padded(rng, batch):
    lengths = rng.integers(3, 12, batch)
    return (
        rng.zipf(1.5, (batch, lengths.max())) % 999 * (np.arange(lengths.max()) < lengths[:, None])
    )


def pixels(rng, batch):
    """Returns images that differ in brightness, and each have some black and some white."""
    values = rng.normal(rng.uniform(80, 170, (batch, 1)), 90, (batch, 192))
    return values.clip(0, 255).astype(np.uint8)


INPUTS = {
    "images": lambda rng, batch: pixels(rng, batch) / 255,
    "flat_images": lambda rng, batch: rng.normal(rng.normal(size=(batch, 1)), 0.1, (batch, 64)),
    "labels": lambda rng, batch: rng.integers(10, size=batch),
    "rare_labels": lambda rng, batch: (rng.random(batch) < 0.03).astype(np.int32),
    "one_hot": lambda rng, batch: np.eye(10)[rng.integers(10, size=batch)],
    "sparse_masks": lambda rng, batch: 1.0 * (rng.random((batch, 64)) < 0.005),
    "rare_objects": lambda rng, batch: (
        1.0 * (rng.random((batch, 64)) < rng.beta(0.1, 1, (batch, 1)))
    ),
    "padded_ids": padded,
    "buckets": lambda rng, batch: rng.integers(99, size=(batch, rng.choice([8, 16, 32]))),
    "prices": lambda rng, batch: rng.lognormal(0, 2, (batch, 4)),
    "positions": lambda rng, batch: rng.integers(1000) + np.arange(8 * batch),
}


@pytest.mark.parametrize("kind", INPUTS)
def test_other_batches_of_the_same_data_raise_no_alarm(rng, kind):
    alarms = collections.Counter()
    for count in (1, 2, 3, 4, 6):
        for batch in (1, 4, 32) * 12:
            sides = ([(INPUTS[kind](rng, batch),) for _ in range(count)] for _ in range(2))
            alarms.update((count, batch, x) for x in input_findings(*sides))
    assert not alarms


@pytest.mark.parametrize(
    "kind, fault, is_shuffled, words",
    [
        ("images", lambda x: x * 255 / 256, False, "same examples"),
        ("images", lambda x: x * 255 / 256, True, "another range"),
        ("images", lambda x: x - 0.5, True, "another range"),
        ("images", lambda x: x[:16], True, "shape"),
        ("images", lambda x: np.where(x > 0, x, np.nan), True, "not finite"),
        ("flat_images", lambda x: 255 * x, True, "another range"),
        ("labels", lambda x: x + 1, False, "same examples"),
        ("one_hot", lambda x: 0.9 * x + 0.01, True, "another range"),
        ("one_hot", np.zeros_like, True, "another range"),
        ("rare_labels", lambda x: 2 * x - 1, False, "same examples"),
        ("padded_ids", lambda x: x + 1, False, "same examples"),
    ],
)
def test_a_fault_in_the_batches_is_noticed(rng, kind, fault, is_shuffled, words):
    noticed = 0
    for _ in range(30):
        theirs, others = ([INPUTS[kind](rng, 32) for _ in range(6)] for _ in range(2))
        ours = map(fault, others if is_shuffled else theirs)
        noticed += words in "".join(input_findings([(x,) for x in theirs], [(x,) for x in ours]))
    assert noticed >= 27


@pytest.mark.parametrize("encode", [lambda x: x, lambda x: np.eye(10)[x]], ids=["ids", "one_hot"])
def test_labels_out_of_step_are_told_from_renumbered_or_random_ones(rng, encode):
    for _ in range(20):
        images, labels = rng.random((6, 32, 4)), rng.integers(10, size=(6, 32))
        theirs, late, renumbered, drawn = (
            list(zip(images, encode(x), strict=True))
            for x in (labels, np.roll(labels, 1), (labels * 3) % 10, rng.permuted(labels))
        )
        assert "out of step" in "".join(input_findings(theirs, late, again=theirs))
        assert not input_findings(theirs, renumbered, again=theirs)
        assert not input_findings(theirs, late, again=drawn)
        assert not input_findings(theirs, drawn, again=theirs, source="iterators")
        assert not input_findings(theirs, theirs[::-1], again=theirs)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_restored_values_in_another_order_are_noticed(rng, is_transposed):
    stored = rng.normal(size=(8, 8)).astype(np.float32)

    def restored(rng, size):
        return stored.T if is_transposed else stored

    assert first_value_alarms(rng, lambda *_: stored, restored, 64, 1, mark=1) == is_transposed
