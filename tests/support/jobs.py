"""A very small pretraining job, and ways to read what it leaves."""

import json
import shutil
import sys

import numpy as np
import pytest

from harness.data.formats import example, tfrecord
from tests.support.processes import Command, Forked, forked_ranks, horovodrun

# Without the switch, horovodrun takes MPI wherever that is built.
GLOO = ("horovodrun", "--gloo")
LENGTH, PREDICTIONS = 16, 3
CONFIG = {
    "vocab_size": 24,
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "max_position_embeddings": LENGTH,
    "type_vocab_size": 2,
    "initializer_range": 0.3,
}
NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}


def make_examples(count, seed=0, masks=None):
    rng = np.random.default_rng(seed)
    examples = []
    for _ in range(count):
        mask = np.arange(LENGTH) < rng.integers(5, LENGTH + 1)
        used = np.arange(PREDICTIONS) < (masks or rng.integers(1, PREDICTIONS + 1))
        positions = rng.permutation(np.arange(1, mask.sum()))[:PREDICTIONS]
        features = {
            "input_ids": rng.integers(1, CONFIG["vocab_size"], LENGTH) * mask,
            "input_mask": mask * 1,
            "segment_ids": (np.arange(LENGTH) > 3) * mask * 1,
            "masked_lm_positions": positions * used,
            "masked_lm_ids": rng.integers(1, CONFIG["vocab_size"], PREDICTIONS) * used,
            "masked_lm_weights": used * 1.0,
            "next_sentence_labels": rng.integers(0, 2, 1),
        }
        examples.append({name: values.tolist() for name, values in features.items()})
    return examples


def write_examples(path, examples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for features in examples:
            floats = {name: x for name, x in features.items() if isinstance(x[0], float)}
            integers = {name: x for name, x in features.items() if name not in floats}
            file.write(tfrecord.frame(example.encode(integers, floats)))


def read_examples(path):
    with tfrecord.RecordFile(str(path)) as file:
        payloads = [file.read(*place, pytest.fail) for place in file.walk(pytest.fail)]
    return [{k: list(x) for k, (_, x) in example.decode(p).items()} for p in payloads]


def flip_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x55
    path.write_bytes(content)


def read_checkpoint(prefix):
    from harness.compat import tf

    reader = tf.train.NewCheckpointReader(str(prefix))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def only_weights(tensors):
    slots = ("/adam_m", "/adam_v", "/accum")
    return {name: x for name, x in tensors.items() if "/" in name and not name.endswith(slots)}


def write_checkpoint(prefix, tensors):
    from harness.compat import tf

    names = list(tensors)
    values = [tf.constant(value) for value in tensors.values()]
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
    )


class Output:
    def __init__(self, path):
        self.path = path

    def __truediv__(self, name):
        return self.path / name

    def __str__(self):
        return str(self.path)

    def steps(self):
        return sorted(int(path.stem.split("-")[1]) for path in self.path.glob("*-[0-9]*.index"))

    def data_file(self, step=None):
        return self / f"model.ckpt-{step or self.steps()[-1]}.data-00000-of-00001"

    def bits(self, step=None):
        return self.data_file(step).read_bytes()

    def tensors(self, step=None):
        return read_checkpoint(self / f"model.ckpt-{step or self.steps()[-1]}")

    def json(self, name="manifest.json"):
        return json.loads((self / name).read_text())

    def log(self):
        lines = (self / "dllog.json").read_text().splitlines()
        assert all(line.startswith("DLLL ") for line in lines)
        return [json.loads(line[5:]) for line in lines]

    def updates(self, key="total_loss"):
        """The records of single steps, whether labelled N or [epoch, N]."""
        records = [r for r in self.log() if r["type"] == "LOG" and key in r["data"]]
        steps = [[0, r["step"]] if isinstance(r["step"], int) else r["step"] for r in records]
        pairs = zip(steps, records, strict=True)
        return [{"step": step[1], **record["data"]} for step, record in pairs if len(step) == 2]

    def column(self, key):
        return [update[key] for update in self.updates(key.replace("step", "total_loss"))]

    def summary(self):
        return {k: v for r in self.log() if r.get("step") == [] for k, v in r["data"].items()}

    def results(self):
        lines = (self / "eval_results.txt").read_text().splitlines()
        return {key: float(value) for key, value in (line.split(" = ") for line in lines)}

    def snapshot(self):
        paths = [path for path in self.path.rglob("*") if path.is_file()]
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


class Job:
    """Trains with shuffling and dropout on, from uneven shards, in NVIDIA's dialect."""

    program, watched = "bert_pretrain", "input_ids:0"
    scales_its_rate, watches_augmented_data = True, False
    # The rate is still warming up at every step that a test reaches, so the end does not shape it.
    endless = (
        "--num_train_steps=1000000",
        "--num_warmup_steps=900000",
        "--learning_rate=9",
        "--nouse_xla",
    )
    third_step = "Iteration: 3 "
    # A loss scale at which the first few updates overflow float16.
    overflowing_scale = 2**22

    def __init__(self, root):
        self.root, self.data, self.config = root, root / "train data", root / "config.json"
        self.out = self.output("out")
        self.configure()
        self.examples = make_examples(40)
        write_examples(self.data / "part-0", self.examples[:31])
        write_examples(self.data / "part-1", self.examples[31:])
        write_examples(root / "eval/part-0", make_examples(21, seed=1))

    def configure(self, **changes):
        self.config.write_text(json.dumps({**CONFIG, **changes}))

    def output(self, name):
        return Output(self.root / name)

    def copy_to(self, root):
        shutil.copytree(self.root, root, dirs_exist_ok=True)
        return type(self)(root)

    def flags(self, *extra, out="out", seed=7):
        return [
            f"--bert_config_file={self.config}",
            f"--input_files_dir={self.data}",
            f"--eval_files_dir={self.root / 'eval'}",
            f"--output_dir={self.root / out}",
            f"--max_seq_length={LENGTH}",
            f"--max_predictions_per_seq={PREDICTIONS}",
            *("--do_train", "--noamp", "--train_batch_size=4", "--eval_batch_size=4"),
            *("--num_train_steps=12", "--num_warmup_steps=2", "--learning_rate=0.01"),
            *([] if seed is None else [f"--seed={seed}"]),
            *extra,
        ]

    def start(self, *extra, out="out", seed=7, **options):
        return Forked(f"harness.{self.program}", *self.flags(*extra, out=out, seed=seed), **options)

    def attempt(self, *extra, **options):
        return self.start(*extra, **options).result()

    def run(self, *extra, **options):
        return self.attempt(*extra, **options).ok()

    def start_ranks(self, ranks, *extra, out="out", launcher=GLOO):
        program = (sys.executable, "-m", f"harness.{self.program}")
        words = ("-np", ranks, *program, *self.flags(*extra, out=out))
        return horovodrun("--gloo", *words) if launcher is GLOO else Command(*launcher, *words)

    def attempt_ranks(self, ranks, *extra, out="out"):
        return forked_ranks(ranks, f"harness.{self.program}", *self.flags(*extra, out=out))

    def observe(self, *runs, ranks=1, apart=False):
        """Does several runs in one launch (see `observer`). Returns [run][rank] reports."""
        plan = self.root / "plan.json"
        plan.write_text(
            json.dumps([{"program": self.program, "watched": self.watched, **run} for run in runs])
        )
        if ranks == 1:
            self.observed = Forked("tests.support.observer", plan).result().ok()
        else:
            self.observed = forked_ranks(ranks, "tests.support.observer", plan, apart=apart).ok()
        reports = [json.loads((self.root / f"report-{r}.json").read_text()) for r in range(ranks)]
        return list(zip(*reports, strict=True))
