"""Jobs that AWS's own training toolkit launches, in a temporary base directory."""

import contextlib
import itertools
import json
import re
import shutil
import sys

import numpy as np
import pytest

from harness import app, bert_pretrain, platforms
from harness.compat import tf
from harness.data.formats import example, tfrecord
from harness.errors import InputError
from harness.platforms.sagemaker import SageMaker
from tests.support.fifos import Feeder, recordio
from tests.support.image_jobs import write_raw_records
from tests.support.jobs import Output, make_examples, write_examples
from tests.support.own_jobs import PlainJob
from tests.support.processes import ROOT, Command, Forked
from tests.support.text_jobs import VOCABULARY

METRICS = json.loads((ROOT / "deploy/sagemaker/metrics.json").read_text())
CONVNET = {"program": "convnet", "epochs": 12, "batch-size": 16, "learning-rate": 0.003, "seed": 7}
NO_DATA = ("--input_files_dir=", "--eval_files_dir=")


def container(base, channels=(), hyperparameters=(), hosts=("localhost",), **each_channel):
    """Lays out a container, and returns its variables. `channels` gives each one's mode."""
    for folder in ("input/config", "model", "output/data", "checkpoints"):
        (base / folder).mkdir(parents=True, exist_ok=True)
    for name, content in {
        "hyperparameters": {name: json.dumps(x) for name, x in dict(hyperparameters).items()},
        "inputdataconfig": {
            name: {"TrainingInputMode": mode, **each_channel}
            for name, mode in dict(channels).items()
        },
        "resourceconfig": {"current_host": hosts[0], "hosts": hosts},
    }.items():
        (base / f"input/config/{name}.json").write_text(json.dumps(content))
    return {"SAGEMAKER_BASE_DIR": str(base), "TRAINING_JOB_NAME": "job"}


def train(base, channels, hyperparameters):
    (base / "code").mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "deploy/sagemaker/entry.py", base / "code")
    platforms = {"program": "entry.py", "submit_directory": str(base / "code"), "job_name": "job"}
    platforms = {f"sagemaker_{name}": value for name, value in platforms.items()}
    env = container(base, channels, {**hyperparameters, **platforms, "model_dir": "/opt/ml/model"})
    env.update(AWS_EC2_METADATA_DISABLED="true", PYTHONPATH=str(ROOT))
    toolkit = "from sagemaker_training import trainer; trainer.train()"
    return Command(sys.executable, "-c", toolkit, env=env).result()


def metrics(output):
    found = {each["Name"]: re.findall(each["Regex"], output) for each in METRICS}
    return {name: float(values[-1]) for name, values in found.items() if values}


def serve(base, **inputs):
    """Loads the model as TensorFlow Serving does."""
    with tf.Graph().as_default(), tf.Session() as session:
        loaded = tf.saved_model.load(session, ["serve"], str(base / "model/1"))
        signature = loaded.signature_def["serving_default"]
        feeds = {end.name: inputs[key] for key, end in signature.inputs.items()}
        return session.run({key: end.name for key, end in signature.outputs.items()}, feeds)


def accuracy(job, base):
    scores = serve(base, image=np.float32(job.images[100:, ..., None] / 255))["scores"]
    return np.mean(scores.argmax(1) == job.labels[100:])


def test_convnet_in_file_mode(convnet):
    base = convnet.root / "ml"
    shutil.copytree(convnet.data, base / "input/data/training")
    found = metrics(train(base, {"training": "File"}, CONVNET).ok().output)
    assert found["validation:accuracy"] > 0.8 and found["train:throughput"] > 0
    assert list(base.glob("checkpoints/*.index")) and accuracy(convnet, base) > 0.8


def test_convnet_in_pipe_mode(convnet):
    base, pairs = convnet.root / "ml", zip(convnet.images, convnet.labels, strict=True)
    framed = [
        tfrecord.frame(
            example.encode(
                {"label": [int(label)], "height": [12], "width": [12], "depth": [1]},
                {},
                {"image_raw": [image.tobytes()]},
            )
        )
        for image, label in pairs
    ]
    data, channels = base / "input/data", {"train": "Pipe", "eval": "Pipe"}
    with (
        Feeder(data, "train", [b"".join(framed[:100])] * 30),
        Feeder(data, "eval", [b"".join(framed[100:])] * 30),
    ):
        result = train(base, channels, {**CONVNET, "num_train_examples": 100}).ok()
    assert metrics(result.output)["validation:accuracy"] > 0.8 and accuracy(convnet, base) > 0.8


def test_bert_classification(classifier):
    base, root = classifier.root / "ml", classifier.root
    channels = {
        "train": root / "train.csv",
        "validation": root / "held out.csv",
        "vocab_file": classifier.vocabulary,
        "bert_config_file": classifier.config,
    }
    for name, path in channels.items():
        (base / "input/data" / name).mkdir(parents=True)
        shutil.copy(path, base / "input/data" / name)
    settings = {"do_train": True, "do_eval": True, "num_train_epochs": 4, "learning_rate": 3e-3}
    sizes = {"train_batch_size": 8, "max_seq_length": 16, "seed": 7}
    stated = {"program": "bert_classify", **settings, **sizes}
    result = train(base, dict.fromkeys(channels, "File"), stated).ok()
    assert metrics(result.output)["validation:accuracy"] > 0.8
    extras = Output(base / "model/1/assets.extra")
    assert (extras / "vocab.txt").read_text().split() == VOCABULARY
    texts, labels = zip(*classifier.held_out, strict=True)
    rows = [[VOCABULARY.index(word) for word in f"[CLS] {x} [SEP]".split()] for x in texts]
    ids = np.int32([row + [0] * (16 - len(row)) for row in rows])
    found = serve(base, input_ids=ids, input_mask=np.sign(ids), segment_ids=0 * ids)
    answers = np.array(extras.json()["config"]["labels"])[found["probabilities"].argmax(1)]
    assert np.mean(answers == labels) > 0.8
    assert (base / "output/data/eval_results.txt").exists()


def test_the_reason_for_a_failure_is_kept(tmp_path):
    assert train(tmp_path, {}, {**CONVNET, "epochs": "many"}).status
    assert "--epochs" in (tmp_path / "output/failure").read_text()


@pytest.fixture
def parse(tmp_path, monkeypatch):
    def parse(*arguments, env=(), **layout):
        for name, value in {**container(tmp_path, **layout), **dict(env)}.items():
            monkeypatch.setenv(name, value)
        return app.parse(bert_pretrain.MODEL.define_flags, arguments, platforms.current())

    return parse


def test_hyperparameters_keep_their_values_and_explicit_flags_win(parse, tmp_path):
    stated = {"do_eval": False, "train-batch-size": 4.0, "keep_best": None, "seed": 1}
    stated |= {"input_file": ["a b", "c"], "model_dir": "s3://bucket/job/model"}
    # The toolkit's copy has been through a shell.
    passed = ["--do_eval", "False", "--input_file", "['a b', 'c']", "--keep_best", ""]
    split = ["--do_eval", "False", "--input_file", "[a", "b,", "c]", "--keep_best"]
    env, channels = {"SM_USER_ARGS": json.dumps(passed)}, {"train": "File", "eval": "FastFile"}
    flags = parse("--seed=2", *split, hyperparameters=stated, channels=channels, env=env)
    assert (flags.do_eval, flags.train_batch_size, flags.keep_best) == (False, 4, None)
    assert (flags.seed, flags.input_file, flags.input_files_dir) == (2, "a b,c", None)
    assert flags.eval_files_dir == str(tmp_path / "input/data/eval")
    assert flags.output_dir == str(tmp_path / "checkpoints")
    assert parse("--output_dir=mine").output_dir == "mine"


def test_a_hyperparameter_that_looks_like_a_number_keeps_its_spelling(tmp_path):
    container(tmp_path)
    stated = {"name": "1.10", "rate": "1e-4", "steps": "1e3"}
    (tmp_path / "input/config/hyperparameters.json").write_text(json.dumps(stated))
    assert SageMaker(tmp_path).hyperparameters == {"name": "1.10", "rate": "1e-4", "steps": 1000}


def test_hosts_or_ranks_that_would_not_share_the_work_are_refused(parse):
    with pytest.raises(InputError, match=r"2 hosts.*no launcher"):
        parse(hosts=("algo-1", "algo-2"))
    ranks = {f"HOROVOD_{name}": "2" for name in ("SIZE", "LOCAL_SIZE")} | {"HOROVOD_RANK": "0"}
    with pytest.raises(InputError, match=r"2 rank.*train_0 to train_1"):
        parse(channels={"train": "Pipe"}, env=ranks)


def test_a_sharded_channel_is_not_counted_as_an_epoch(convnet):
    base = convnet.root / "ml"
    write_raw_records(base / "input/data/train", "train", convnet.images, convnet.labels)
    env = container(base, {"train": "File"}, hosts=("a", "b"), S3DistributionType="ShardedByS3Key")
    env.update(HOROVOD_RANK="0", HOROVOD_SIZE="2")
    convnet.attempt("--train=", env=env).fails("only a part", "--num_train_examples")


def test_a_half_synchronised_directory_resumes_bit_equal(trained):
    base = trained.root / "ml"
    env, run = container(base), Output(base / "checkpoints")
    shutil.copytree(trained.out.path, run.path, dirs_exist_ok=True)
    run.data_file(12).write_bytes(run.bits(12)[:100])
    (run / "model.ckpt-8.json").unlink()
    flags = [flag for flag in trained.flags() if not flag.startswith("--output_dir")]
    Forked("harness.bert_pretrain", *flags, env=env).result().ok().says("(step 4)")
    assert run.bits() == trained.out.bits() and (base / "model/1/saved_model.pb").exists()


def framed(root, examples):
    write_examples(root / "scratch", examples)
    return (root / "scratch").read_bytes()


def test_a_stream_resumes_bit_equal_and_checks_use_up_no_pass(job):
    content = framed(job.root, job.examples)

    def run(name, *flags, out):
        env = container(base := job.root / name, {"train": "Pipe"})
        # The platform's RecordIO wrapper makes one record of each file.
        with Feeder(base / "input/data", "train", [recordio(content)] * 3) as feeder:
            job.run(*NO_DATA, *flags, out=out, env=env)
        return feeder.opened

    assert run("first", "--run_steps=5", out="out") == 1
    run("second", out="out")
    assert run("third", out="straight") == 2
    assert job.out.bits() == job.output("straight").bits()


@pytest.mark.ranks
def test_each_rank_reads_its_own_pipe_and_then_evaluates(job, monkeypatch):
    shards, base = [make_examples(24, seed) for seed in (0, 1)], job.root / "ml"
    names = [f"{stem}_{rank}" for stem in ("train", "eval") for rank in (0, 1)]
    for name, value in container(base, dict.fromkeys(names, "Pipe")).items():
        monkeypatch.setenv(name, value)
    with contextlib.ExitStack() as stack:
        for name, shard in zip(names, itertools.cycle(shards)):
            stack.enter_context(Feeder(base / "input/data", name, [framed(job.root, shard)] * 2))
        (reports,) = job.observe({"flags": job.flags(*NO_DATA, "--do_eval")}, ranks=2)
    for report, shard in zip(reports, shards, strict=True):
        seen = [ids for batch in report["batches"] for ids in batch]
        assert sorted(seen) == sorted([features["input_ids"] for features in shard] * 2)
    job.observed.says("for Sentences = 48")


def test_a_cut_or_exhausted_pipe_ends_the_job_with_its_cause(job):
    content = framed(job.root, job.examples)
    for name, sent, cause, status in (
        ("cut", content[:-1], "truncated", 2),
        ("spent", content, "passes are used up", 1),
    ):
        env = container(base := job.root / name, {"train": "Pipe"})
        with Feeder(base / "input/data", "train", [sent]):
            result = job.attempt(*NO_DATA, "--pipe_timeout_secs=1", out=f"{name} run", env=env)
        result.fails("the channel train", cause, status=status)
        assert cause in (base / "output/failure").read_text()


def test_damage_in_a_pipe_counts_over_the_whole_job(job):
    records = [bytearray(framed(job.root, [features])) for features in job.examples]
    for number in (3, 9):
        records[number][20] ^= 1
    for allowed in (1, 2):
        env = container(base := job.root / f"ml{allowed}", {"train": "Pipe"})
        with Feeder(base / "input/data", "train", [b"".join(records)] * 3):
            result = job.attempt(*NO_DATA, f"--max_corrupt_records={allowed}", env=env)
        if allowed == 1:
            result.fails("the channel train, offset", "--max_corrupt_records (now 1)")
    result.ok().says("2 damaged record(s)")


OWN_MODULE = """
from absl import flags
from tests.support.own_code import by_hand, in_order

flags.DEFINE_string("model_dir", "mine", "")
flags.DEFINE_integer("batch_size", 512, "")
"""


def test_a_model_fn_with_no_predictions_and_its_own_defaults(tmp_path):
    job, base = PlainJob(tmp_path), tmp_path / "ml"
    (tmp_path / "mine.py").write_text(OWN_MODULE)
    stated = {"model": "mine:by_hand", "input_fn": "mine:in_order", "train_steps": 100}
    env = container(base, hyperparameters={**stated, "params": {"data": str(job.data)}})
    result = Forked(
        "harness.train", env=env, prepare=job.with_path(tmp_path), cwd=tmp_path
    ).result()
    result.ok().says("SM_MODEL_DIR gets no SavedModel")
    assert Output(base / "checkpoints").steps() == [8] and not (tmp_path / "mine").exists()


def test_a_number_in_a_channels_name_does_not_make_it_one_ranks(tmp_path):
    container(tmp_path, dict.fromkeys(("train_2017", "eval_0", "eval_1"), "File"))
    stems = [channel.stem for channel in SageMaker(tmp_path).channels.values()]
    assert stems == ["train_2017", "eval", "eval"]


def test_a_misspelt_channel_is_refused(job):
    env = container(job.root / "ml", {"init_checkpont": "File"})
    job.attempt(env=env).fails("channel init_checkpont", "mean init_checkpoint")
