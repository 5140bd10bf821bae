"""ResNet-50 training (batch 16, 224 pixels, float32), in alternation with TF 1.15 and PyTorch.

python -m benchmarks.resnet_speed PHOTOS [--rounds=3] [--original_python=P] [--torch_python=P]

PHOTOS is a folder of JPEGs. Ours decodes and augments them; the peers reuse one batch of noise.
"""

import argparse
import functools
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import common
from harness.data import example, image_folders, tfrecord

BATCH, WARM_UP_STEPS, TIMED_STEPS = 16, 2, 6
STEPS = WARM_UP_STEPS + TIMED_STEPS
# 4.09 billion multiply-adds forward, and twice as many backward.
GIGAFLOPS = 24.5


def write_photos(photos: Path, directory: Path) -> None:
    records = (
        example.encode({"image/class/label": [1 + n % 1000]}, {}, {"image/encoded": p.read_bytes()})
        for n, p in enumerate(image_folders.images_under(photos)[:1000])
    )
    (directory / "train-00000-of-00001").write_bytes(b"".join(map(tfrecord.frame, records)))


def ours(data_dir: Path, waits: list[float]) -> float:
    """Images a second in the median timed step. It adds the share of input wait to `waits`."""
    with tempfile.TemporaryDirectory() as run:
        common.run(
            [
                *(*common.RESNET, "--mode=train", f"--data_dir={data_dir}", f"--results_dir={run}"),
                *(f"--batch_size={BATCH}", "--num_iter=90", f"--run_steps={STEPS}", "--seed=1"),
                *("--display_every=1", "--log_filename=dllog.json", "--xla"),
            ]
        )
        timed = [record["data"] for record in common.logged_steps(Path(run))][WARM_UP_STEPS:]
    seconds = [BATCH / float(step["imgs_per_sec"]) for step in timed]
    waits.append(100 * sum(step["input_wait"] for step in timed) / sum(seconds))
    return BATCH / statistics.median(seconds)


def peer(python: Path, script: str, *words: str) -> float:
    path = Path(__file__).with_name(script)
    output, _ = common.run([python, path, *words, str(BATCH), str(STEPS)])
    return BATCH / statistics.median(common.step_seconds(output)[WARM_UP_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--original_python", type=Path)
    parser.add_argument("--torch_python", type=Path)
    arguments = parser.parse_args()
    old_python = arguments.original_python or common.original_environment()
    torch_python = arguments.torch_python or common.torch_environment()

    def one_round(number: int) -> dict[str, float]:
        waits: list[float] = []
        programs = {
            "TensorFlow 1.15": functools.partial(peer, old_python, "original_resnet.py"),
            "harness": functools.partial(ours, Path(scratch), waits),
            "PyTorch": functools.partial(peer, torch_python, "torch_resnet.py", "train"),
        }
        peak = float(common.run([sys.executable, "-m", "benchmarks.matmul_peak"])[0])
        order = reversed(programs) if number % 2 else iter(programs)
        rates = {name: programs[name]() for name in order}
        rate = rates["harness"]
        return {
            **{f"{name}, images/s": rates[name] for name in programs},
            "against TensorFlow 1.15 (target 1.6)": rate / rates["TensorFlow 1.15"],
            "against PyTorch (target 1.1)": rate / rates["PyTorch"],
            f"share of peak, at {GIGAFLOPS} GFLOP an image": rate * GIGAFLOPS / peak,
            "input wait, % of the step (target under 3)": max(waits),
        }

    with tempfile.TemporaryDirectory() as scratch:
        write_photos(arguments.photos, Path(scratch))
        common.report_rounds(one_round, arguments.rounds)


if __name__ == "__main__":
    main()
