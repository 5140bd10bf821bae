"""Sets of numbered shards that are not whole."""

import json

from tests.integration.test_sagemaker import container
from tests.support.jobs import make_examples, write_examples


def number_the_shards(job, count):
    for number in range(2):
        (job.data / f"part-{number}").rename(job.data / f"part-{number:05}-of-{count:05}")


def test_missing_shards_are_refused_unless_that_is_meant(job):
    number_the_shards(job, 8)
    job.attempt().fails(
        "6 of 8 shards are missing", "part-00002-of-00008", "--allow_missing_shards"
    )
    assert not job.out.steps()
    job.run("--allow_missing_shards", "--run_steps=1")

    # As a release that had no such flag would have left it.
    state = job.out.json("model.ckpt-1.json")
    del state["manifest"]["flags"]["allow_missing_shards"]
    (job.out / "model.ckpt-1.json").write_text(json.dumps(state))
    for _ in range(2):
        job.run("--run_steps=1").says("goes on with them")
    (job.data / "part-00001-of-00008").unlink()
    job.attempt().fails("7 of 8 shards are missing")


def test_a_channel_that_is_meant_to_hold_a_part_may_lack_the_rest(job):
    env = container(base := job.root / "ml", {"train_0": "File"})
    write_examples(base / "input/data/train_0/part-00000-of-00008", job.examples)
    job.run("--input_files_dir=", "--run_steps=1", env=env)


def test_ranks_may_hold_the_parts_of_a_set_if_together_they_hold_all(job):
    for name, count in (("whole", 2), ("short", 3)):
        for rank in range(2):
            path = job.root / f"{name}-{rank}/part-{rank:05}-of-{count:05}"
            write_examples(path, make_examples(20, seed=rank))
    whole, short = job.observe(
        *(
            {
                "flags": job.flags(
                    f"--input_files_dir={job.root}/{x}-{{rank}}", "--run_steps=1", out=x
                )
            }
            for x in ("whole", "short")
        ),
        ranks=2,
    )
    assert not any(report["error"] for report in whole)
    assert all("1 of 3 shards are missing" in report["error"] for report in short)
