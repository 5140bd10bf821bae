"""What the programs say about wrong and damaged records."""

import gzip
import zlib

import pytest

from harness.data.formats.tfrecord import frame
from tests.support.jobs import LENGTH, flip_byte, make_examples, write_examples
from tests.support.processes import python


def offset_of(path, number):
    content, offset = path.read_bytes(), 0
    for _ in range(number):
        offset += int.from_bytes(content[offset : offset + 8], "little") + 16
    return offset


def test_a_wrong_length_names_the_file_feature_lengths_and_flag(job):
    job.attempt("--max_seq_length=12").fails(
        "part-0", "'input_ids'", "length 16", "--max_seq_length is 12"
    )
    job.attempt("--max_predictions_per_seq=5").fails(
        "part-0", "'masked_lm_positions'", "length 3", "--max_predictions_per_seq is 5"
    )
    assert not job.out.path.exists()


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        ({"segment_ids": None}, ("'segment_ids'", "is missing")),
        ({"input_ids": [24] * LENGTH}, ("'input_ids'", "holds 24", "0 to 23", "vocab_size")),
        ({"masked_lm_positions": [-1, 0, 0]}, ("'masked_lm_positions'", "holds -1")),
        ({"input_mask": [1.0] * LENGTH}, ("'input_mask'", "float values", "not int64")),
        ({"masked_lm_weights": [float("nan")] * 3}, ("'masked_lm_weights'", "not finite")),
    ],
)
def test_records_that_do_not_fit_the_model(job, change, phrases):
    features = {**job.examples[0], **change}
    write_examples(job.data / "part-2", [{name: x for name, x in features.items() if x}])
    job.attempt().fails("part-2", "offset 0", *phrases)


def test_files_that_are_not_records(job):
    job.attempt(f"--input_files_dir={job.root}/none*").fails(
        "--input_files_dir", "none*", "no data files"
    )
    (job.data / "notes.txt").write_text("x marks the spot\n" * 9)
    job.attempt().fails("notes.txt", "not a TFRecord file")
    (job.data / "notes.txt").write_bytes(frame(b"\xff\xff"))
    job.attempt().fails("notes.txt", "not a tf.train.Example")


def test_bad_evaluation_records_are_found_before_training(job):
    (job.root / "eval/part-0").write_text("not records at all")
    job.attempt("--do_eval").fails("eval/part-0")
    assert not job.out.path.exists()


def test_companions_are_passed_over_and_compression_is_detected(job):
    for name in ("_SUCCESS", ".DS_Store", "part-0.idx", "part-0.tfindex"):
        (job.data / name).write_text("0 512\n")
    for name, compress in (("part-0", gzip.compress), ("part-1", zlib.compress)):
        (job.data / name).write_bytes(compress((job.data / name).read_bytes()))
    ((report,),) = job.observe({"flags": job.flags("--num_train_steps=10")})
    seen = [ids for batch in report["batches"] for ids in batch]
    assert sorted(seen) == sorted(features["input_ids"] for features in job.examples)


@pytest.mark.parametrize("fault", ["checksum", "length"])
def test_a_fault_met_while_training_stops_the_run_with_its_work_saved(job, fault):
    examples = make_examples(600)
    if fault == "length":
        examples[300]["input_ids"].append(0)
    path = job.data / "part-0"
    write_examples(path, examples)
    offset = offset_of(path, 300)
    if fault == "checksum":
        flip_byte(path, offset + 40)
    cause = ["--max_corrupt_records"] if fault == "checksum" else ["length 17", "--max_seq_length"]
    job.attempt("--num_train_steps=160").fails(str(path), f"offset {offset}", *cause)
    assert job.out.steps() == job.out.column("step")[-1:]
    if fault == "checksum":
        job.run("--num_train_steps=160", "--max_corrupt_records=1").says("1 damaged record(s)")
        assert job.out.column("step") == list(range(1, 161))


def test_damage_is_skipped_and_counted_and_hides_nothing_after_it(job):
    first, second = job.data / "part-0", job.data / "part-1"
    cut = offset_of(first, 30)
    flip_byte(second, offset_of(second, 5) + 3)
    flip_byte(first, offset_of(first, 7) + 50)
    first.write_bytes(first.read_bytes()[: cut + 20])
    job.attempt().fails("part-0", f"offset {cut}:", "truncated")
    job.attempt("--max_corrupt_records=2").fails("--max_corrupt_records", "now 2")

    flags = job.flags("--max_corrupt_records=3", "--train_batch_size=37", "--num_train_steps=3")
    ((report,),) = job.observe({"flags": flags})
    intact = [x["input_ids"] for n, x in enumerate(job.examples) if n not in (7, 30, 31 + 5)]
    assert [sorted(batch) for batch in report["batches"]] == [sorted(intact)] * 3
    assert job.out.summary()["corrupt_records"] == 3


def test_files_with_nothing_intact_do_not_hang(job):
    for path in job.data.iterdir():
        path.write_text("no records here, only words")
    job.attempt("--max_corrupt_records=9").fails("--input_files_dir", "no intact record")


def test_inspect_counts_verifies_and_shows(job):
    python("harness.records", "inspect", job.data, "--samples", "2").ok().says(
        "part-0: 31 records, 0 damaged",
        "Total: 40 records",
        "int64 [16], values 0 to 23",
        "Record 2:",
        str(job.examples[1]["masked_lm_ids"]),
    )
    offset = offset_of(job.data / "part-1", 2)
    flip_byte(job.data / "part-1", offset + 30)
    result = python("harness.records", "inspect", f"{job.data}/part-*")
    result.fails("part-1: 8 records, 1 damaged", f"offset {offset}", status=1)
    python("harness.records", "count").fails("usage")
