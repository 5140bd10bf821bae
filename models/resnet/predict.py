"""Implements `harness.resnet --mode=predict`, which classifies image files."""

from pathlib import Path

from harness.cli.flagset import Flags, require, spelling
from harness.errors import InputError
from harness.host import launchers, process
from harness.models.images import image_files
from harness.models.resnet.flags import resolve_flags
from harness.models.resnet.from_checkpoint import as_trained, choose_network


def predict(flags: Flags) -> None:
    """Prints the most likely class, and its probability, for each image in --to_predict."""
    resolve_flags(flags)
    require(flags, "to_predict")
    target = Path(flags.to_predict).expanduser()
    paths = image_files.images_under(target) if target.is_dir() else [target]
    if not paths or not target.exists():
        raise InputError(f"--to_predict: there is no image at {target}. Correct the path.")
    if launchers.detect().rank == 0:
        process.prepare()
        process.hide_gpus()
        _classify(flags, paths, name_each=target.is_dir())


def _classify(flags: Flags, paths: list[Path], name_each: bool) -> None:
    from harness.checkpoints import loading
    from harness.checkpoints.directory import CheckpointDir
    from harness.export import inference
    from harness.models.resnet import serving

    is_trained = CheckpointDir(Path(flags.output_dir).expanduser()).steps()
    source = "init_checkpoint" if flags.init_checkpoint and not is_trained else "output_dir"
    checkpoint = loading.locate(getattr(flags, source), spelling(flags, source))
    found = checkpoint.describe()
    config, serving_config = choose_network(flags, found)
    graph = serving.from_pixels(config, as_trained(config, serving_config, found))
    assert graph.predictor is not None
    with inference.restored(graph, checkpoint, spelling(flags, source)) as model:
        for path, batch in zip(paths, graph.predictor.load(paths), strict=True):
            (probabilities,) = model.run(batch)["probs_ref"]
            best = probabilities.argmax()
            print(best, probabilities[best], *[path] * name_each, flush=True)
