"""ResNet-50 training. Ours decodes and augments photos; the peers reuse one batch of noise."""

from pathlib import Path

from benchmarks import bench, contest
from benchmarks.bench import FASTER_TORCH, HARNESS, HERE, PEAK, TORCH, Bench
from benchmarks.figures import Figure
from harness.data.formats import example, tfrecord
from harness.models.images import image_files

OLD = "TensorFlow 1.15"


def resnet(setup: Bench) -> list[Figure]:
    """ResNet-50 training: batch 16, 224 pixels, float32"""
    batch, data, run = 2 if setup.quick else 16, setup.directory(), setup.directory()
    _write_photos(setup.data("photos"), data)
    flags = [
        *("--mode=train", "--benchmark", f"--data_dir={data}", f"--results_dir={run}"),
        *(f"--batch_size={batch}", "--num_iter=90", "--seed=1", "--xla"),
        *("--display_every=1", "--warmup_steps=1", "--log_filename=dllog.json"),
    ]
    commands: dict[str, bench.Command] = {
        OLD: [setup.original_python, HERE / "original_resnet.py", str(batch)],
        HARNESS: bench.ours("resnet", *flags),
        PEAK: bench.PEAK_COMMAND,
    }
    with contest.Contestant(setup.torch("torch_resnet.py", "train", str(batch))) as torch:
        alone = [batch / seconds for seconds in torch.steps(3 + setup.rounds(5))[3:]]
        with contest.entered(commands) as contestants:
            rates = bench.race({**contestants, TORCH: torch}, batch, setup.rounds(5))
            contestants[HARNESS].finish()
    return [
        *bench.rate_figures(rates, "images", {OLD: 2, FASTER_TORCH: 1.25}),
        Figure("PyTorch before the others start, with no turns, images/s", alone),
        *bench.peak_figures(rates, run, 80),
    ]


def _write_photos(photos: Path, directory: Path) -> None:
    records = (
        example.encode({"image/class/label": [1 + n % 1000]}, {}, {"image/encoded": p.read_bytes()})
        for n, p in enumerate(image_files.images_under(photos)[:1000])
    )
    (directory / "train-00000-of-00001").write_bytes(b"".join(map(tfrecord.frame, records)))
