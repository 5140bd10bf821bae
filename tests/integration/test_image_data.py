"""Reading images: odd and broken files, arrays, IDX files and raw records."""

import pytest

from tests.support.image_jobs import (
    write_shard,
)

TRAIN_SHARD, VALIDATION_SHARD = "train-00000-of-00002", "validation-00000-of-00001"


def test_a_broken_image_is_named_and_the_work_is_saved(resnet):
    damaged = [*resnet.encoded[:31]]
    damaged[17] = damaged[17][:300]
    write_shard(resnet.data / TRAIN_SHARD, damaged, resnet.labels[:31])
    resnet.attempt("--batch_size=1", "--num_iter=50").fails(
        f"{TRAIN_SHARD}, offset", "'photo 17.JPEG' cannot be decoded", "--max_corrupt_records"
    )
    assert resnet.out.steps() == resnet.out.column("step")[-1:] != []
    flags = ("--max_corrupt_records=1", "--batch_size=1", "--num_iter=90")
    resnet.run(*flags).says("1 damaged record(s) were skipped")


def test_evaluation_names_or_leaves_out_a_broken_image(trained_resnet):
    job = trained_resnet
    contents, labels = job.encoded[40:48], job.labels[40:48]
    write_shard(job.data / VALIDATION_SHARD, contents, labels)
    job.run("--mode=evaluate")
    intact = job.out.results()
    broken = [contents[0], b"<html>", *contents[1:3], b"", b"1", b"2", b"3", *contents[3:]]
    labels = [labels[0], 0, *labels[1:3], 0, 0, 0, 0, *labels[3:]]
    write_shard(job.data / VALIDATION_SHARD, broken, labels)
    job.attempt("--mode=evaluate").fails("'photo 1.JPEG' cannot be decoded")
    job.run("--mode=evaluate", "--max_corrupt_records=5")
    assert job.out.results() == pytest.approx(intact, rel=1e-5)


@pytest.mark.ranks
def test_a_broken_image_on_one_rank_stops_both(resnet):
    for rank in range(2):
        contents = [*resnet.encoded[:39], b"?" if rank else resnet.encoded[39]]
        write_shard(resnet.root / f"host{rank}/train-0", contents, resnet.labels[:40])
    flags = resnet.flags(f"--data_dir={resnet.root}/host{{rank}}", "--num_accumulation_steps=2")
    ((chief, other),) = resnet.observe({"flags": flags}, ranks=2)
    assert all("on rank 1" in r["error"] and "photo 39" in r["error"] for r in (chief, other))
    assert chief["weights"] == other["weights"]


@pytest.mark.parametrize(
    ("label", "message"), [(-1, "holds 0, outside 1 to"), (10, "--num_classes is 10")]
)
def test_a_label_out_of_range_is_named(resnet, label, message):
    write_shard(resnet.data / TRAIN_SHARD, resnet.encoded[:31], [label] * 31)
    resnet.attempt().fails(TRAIN_SHARD, "image/class/label", message)
