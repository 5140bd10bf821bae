"""The speed of ResNet-50 training."""

from collections.abc import Iterator

from benchmarks import contest
from benchmarks.bench import Bench
from benchmarks.contest import FASTER_TORCH, HARNESS, OLD, PEAK, TORCH
from benchmarks.figures import Figure
from harness.data.formats import example, tfrecord
from harness.models.images import image_files


def resnet(setup: Bench) -> Iterator[Figure]:
    """Times training against TensorFlow 1.15, PyTorch and the matmul peak.

    Ours decodes and augments photos, while the peers reuse one batch of noise.
    """
    batch, data, run = 2 if setup.quick else 16, setup.directory(), setup.directory()
    records = (
        example.encode({"image/class/label": [1 + n % 1000]}, {}, {"image/encoded": p.read_bytes()})
        for n, p in enumerate(image_files.images_under(setup.data("photos"))[:1000])
    )
    (data / "train-00000-of-00001").write_bytes(b"".join(map(tfrecord.frame, records)))
    flags = [
        *("--mode=train", "--benchmark", f"--data_dir={data}", f"--results_dir={run}"),
        *(f"--batch_size={batch}", "--num_iter=90", "--seed=1", "--xla"),
        *("--display_every=1", "--warmup_steps=1", "--log_filename=dllog.json"),
    ]
    commands = {
        OLD: setup.original("original_resnet.py", str(batch)),
        HARNESS: contest.ours("resnet", *flags),
        PEAK: contest.PEAK_COMMAND,
    }
    with contest.Contestant(setup.torch("torch_resnet.py", "train", str(batch))) as torch:
        alone = [batch / seconds for seconds in torch.steps(3 + setup.rounds(5))[3:]]
        with contest.entered(commands) as contestants:
            rates = contest.race({**contestants, TORCH: torch}, batch, setup.rounds(5))
            contestants[HARNESS].finish()
    yield from contest.rate_figures(rates, "images", {OLD: 2, FASTER_TORCH: 1.25})
    yield Figure("PyTorch before the others start, with no turns, images/s", alone)
    yield from contest.peak_figures(rates, run, 80)
