"""Exports a checkpoint as a frozen inference graph, checked before the file appears.

python -m harness.freeze --checkpoint runs/tiny --output_file model.pb
python -m harness.freeze --checkpoint runs/r50 --output_file model.onnx --format=onnx \\
    --quantize --calibration_files='shards/train-*'
python -m harness.freeze --checkpoint old/model.ckpt-20 --list_nodes
"""

from harness.cli import program
from harness.cli.flagset import Flags, require
from harness.export.flags import check
from harness.export.flags import define as define_flags
from harness.training import host


def main(flags: Flags) -> None:
    host.prepare_process()
    if flags.list_nodes:
        require(flags, "checkpoint")
        from harness.export import meta_graphs

        print(*meta_graphs.describe(meta_graphs.read(flags.checkpoint)), sep="\n")
        return
    output = check(flags)
    from harness.export import freezing

    freezing.freeze(flags, output)


if __name__ == "__main__":
    program.run(main, define_flags)
