"""`harness.benchmark`: its trials, its synthetic data and its recommendation."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness import app, registry
from harness.benchmark import results, sweep, synthetic, trial
from harness.benchmark.grid import Choices, Settings
from harness.data.corruption import CorruptRecordLimit
from harness.data.discovery import FilePatterns
from harness.data.formats import example
from harness.data.input import Input
from harness.data.schema import Bound, Feature, RawArray, Schema
from harness.data.sources import open_source
from harness.data.streams import Position, Share
from harness.errors import InputError
from harness.report import contents as reports
from tests.support import logs
from tests.support.processes import ROOT, python

ONE = ("--precisions=float32", "--xla_modes=off", "--timed_steps=2", "--untimed_steps=1")
BERT = (f"--bert_config_file={ROOT / 'flags/bert_tiny.json'}", "--max_seq_length=128")
WITHOUT_DATA = {
    "bert_pretrain": BERT,
    "bert_classify": BERT,
    "bert_squad": BERT,
    "resnet": ("--arch=resnet20",),
    "convnet": (),
    "ssd": (f"--pipeline_config_path={ROOT / 'flags/ssd_bccd.config'}",),
    "mask_rcnn": (f"--flagfile={ROOT / 'flags/mask_rcnn_small.flags'}",),
}


def first_batch(wanted):
    source = open_source(wanted, CorruptRecordLimit(0))
    records = next(source.training_batches(Position(1), wanted.batch_size, Share(0, 1))).records
    return [{k: x for k, (_, x) in example.decode(r.payload).items()} for r in records]


def benchmark(tmp_path, *arguments):
    """It must leave nothing in the working directory, or in that for temporary files."""
    (place := tmp_path / "empty place").mkdir()
    environ = {"TMPDIR": str(place), "PYTHONPATH": str(ROOT)}
    result = python("harness.benchmark", *arguments, cwd=place, env=environ)
    assert not [x for x in place.rglob("*") if x.suffix not in (".py", ".pyc") and x.is_file()]
    return result


@settings(max_examples=20)
@given(st.integers(1, 9), st.integers(1, 5), st.integers(0, 1), st.integers(1, 200))
def test_synthetic_records_fit_their_schema(tmp_path_factory, length, below, first, batch):
    schema = Schema(
        (
            Feature("ids", "int64", Bound(length), Bound(below), first),
            Feature("mask", "int64", Bound(4), Bound(2)),
            Feature("weights", "float", Bound(length)),
            Feature("pixels", "bytes", Bound(1), raw=RawArray("float32", length)),
        )
    )
    path = tmp_path_factory.mktemp("made") / "records"
    wanted = Input(FilePatterns("data", str(path)), schema, batch)
    assert synthetic.is_possible(wanted)
    synthetic.write(wanted, path, batch)
    found = first_batch(wanted)  # Reading checks each against the schema.
    assert [x["mask"] for x in found] == [[1] * 4] * batch


@pytest.mark.parametrize("name", WITHOUT_DATA)
def test_every_program_is_planned_with_no_data(name, tmp_path):
    model, wanted = registry.load(name), trial.Trial(str(tmp_path), 2, 5, 3)
    outputs = ("--output_dir=mine", "--wandb_project=mine", "--mlflow_experiment=mine")
    flags = app.parse(model.define_flags, [*WITHOUT_DATA[name], *outputs])
    trial.only_time(flags, wanted, tmp_path)
    job = trial.plan(model, wanted, tmp_path, flags, ranks=1)
    job = job.with_checkpoint(None) if job.with_checkpoint else job
    assert len(first_batch(job.train)) == 3 and job.eval is job.export is None
    assert (flags.run_steps, job.log_style.warm_up_updates, flags.benchmark) == (7, 2, True)
    assert flags.output_dir.startswith(str(tmp_path))
    assert not (flags.wandb_project or flags.mlflow_experiment)


@pytest.mark.parametrize("name", WITHOUT_DATA)
def test_every_program_is_timed_with_no_data(name, tmp_path):
    flags = (*ONE, "--batch_sizes=1", "--rank_counts=1", name, *WITHOUT_DATA[name])
    benchmark(tmp_path, *flags).ok().says(f"python -m harness.{name}", "batch_size=1 --noamp")


def test_a_sweep_goes_on_after_a_failure_and_leaves_nothing(job, tmp_path):
    lists = ("--batch_sizes=3", "--rank_counts=1,2", "--json")
    result = benchmark(tmp_path, *ONE, *lists, job.program, *job.flags("--dialect=google")).ok()
    found = logs.strict_json(result.output[result.output.index("{\n") :])
    timed, failed = found["trials"]
    assert (timed["global_batch"], timed["unit"], timed["failure"]) == (3, "sequences", None)
    assert timed["train"]["throughput_p10"] > 0 and timed["share_of_peak"] > 0
    assert "cannot be split between 2" in failed["failure"] and failed["train"] is None
    assert found["recommended"]["flags"] == ["--train_batch_size=3", "--noamp", "--nouse_xla"]
    assert not job.out.path.exists()


def test_a_sweep_over_precision_xla_and_ranks(job, tmp_path):
    lists = ("--precisions=bfloat16", "--xla_modes=on", "--rank_counts=2", "--timed_steps=2")
    result = benchmark(tmp_path, *lists, job.program, *job.flags()).ok()
    result.says("Trial 2 of 2: batch 8, bfloat16, XLA on, 2 rank(s)", "horovodrun -np 2 python")
    assert "failed" not in result.output


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_bad_command_lines(job, tmp_path):
    for arguments, *phrases in (
        ((), "no training program", "bert_pretrain"),
        (("freeze",), "'freeze' is not a training program"),
        (("--batch_sizes=4,0", "resnet"), "--batch_sizes=4,0", "not valid"),
        (("--precisions=int8", "resnet"), "--precisions=int8", "float32, bfloat16, float16"),
        (("--xla_modes=", "resnet"), "--xla_modes=", "not valid", "off and on"),
        ((f"--batch_sizes={','.join(map(str, range(1, 99)))}", "resnet"), "limit of 256"),
    ):
        logs.in_process("harness.benchmark", *arguments).fails(*phrases)
    benchmark(tmp_path, job.program, *job.flags("--manual_fp16")).fails(
        "--manual_fp16", "--precisions=float16"
    )


def test_defaults_follow_the_first_trial():
    choices = Choices([], [], [False, True], [])
    on_gpu = choices.all(16, on_gpu=True)
    assert on_gpu[0] == choices.first._replace(batch_size=16) and len(set(on_gpu)) == 8
    assert on_gpu[-1] == Settings(32, "float16", True, 1)


def test_the_plainest_of_the_fastest_is_recommended(tmp_path):
    def outcome(rate, *tried):
        place = logs.write(tmp_path, logs.finished(rate))
        return sweep.Outcome(Settings(*tried), reports.read([str(place)], None, 0).runs[0])

    outcomes = [
        outcome(90, 8, "float32", False, 1),
        outcome(100, 16, "bfloat16", True, 2),
        outcome(98, 16, "float32", True, 1),
        sweep.Outcome(Settings(32, "float32", False, 1), failure="out of memory"),
    ]
    assert results.recommend(outcomes)[0] == outcomes[2].settings
    assert results.recommend(outcomes[:2])[0] == outcomes[1].settings


def test_a_model_needs_a_batch_flag(tmp_path):
    flags, wanted = app.parse(lambda flags: None, []), trial.Trial(str(tmp_path), 2, 5, None)
    with pytest.raises(InputError, match="no --train_batch_size or --batch_size"):
        trial.plan(registry.load("convnet"), wanted, tmp_path, flags, ranks=1)
