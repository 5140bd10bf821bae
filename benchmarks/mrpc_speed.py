"""Fine-tuning on MRPC, in alternation with two peers. Speed does not depend on the weights."""

from benchmarks import bench, contest
from benchmarks.bench import FASTER_TORCH, HARNESS, TORCH, Bench
from benchmarks.bert_speed import ORIGINAL
from benchmarks.figures import Figure

BATCH = 32


def mrpc(setup: Bench) -> list[Figure]:
    """MRPC fine-tuning: BERT-Base, batch 32, length 128, float32; PyTorch pads batch by batch"""
    data = setup.data("mrpc")
    flags = [
        *("--task_name=mrpc", f"--data_dir={data}", "--do_train", "--learning_rate=2e-5"),
        *(f"--bert_config_file={setup.bert_file}", f"--vocab_file={setup.vocabulary}"),
    ]
    own = (f"--output_dir={setup.directory()}", "--benchmark", "--seed=1")
    torch = setup.torch("torch_bert.py", "classify", setup.bert_file, str(BATCH))
    commands = {
        ORIGINAL: setup.google("run_classifier", *flags),
        HARNESS: bench.ours("bert_classify", *flags, *own),
        TORCH: [*torch, setup.vocabulary.parent, data / "train.tsv"],
    }
    with contest.entered(commands) as contestants:
        rates = bench.race(contestants, BATCH, setup.rounds(), {HARNESS: (3, 2), ORIGINAL: (1, 1)})
    return bench.rate_figures(rates, "pairs", {ORIGINAL: 3.8, FASTER_TORCH: None})
