"""`--mode=predict`: the class and its probability for an image, or each of a directory."""

from pathlib import Path

from harness.cli.flagset import Flags, require, spelling
from harness.cluster import launchers
from harness.data import image_folders
from harness.errors import InputError
from harness.models.resnet.classifier import choose_network
from harness.models.resnet.flags import settle
from harness.training import host


def predict(flags: Flags) -> None:
    settle(flags)
    require(flags, "to_predict")
    target = Path(flags.to_predict).expanduser()
    paths = image_folders.images_under(target) if target.is_dir() else [target]
    if not paths or not target.exists():
        raise InputError(f"--to_predict: there is no image at {target}. Correct the path.")
    if launchers.detect().rank == 0:
        host.prepare_process()
        _classify(flags, paths, name_each=target.is_dir())


def _classify(flags: Flags, paths: list[Path], name_each: bool) -> None:
    from harness.checkpoints import loading
    from harness.checkpoints.store import Store
    from harness.compat import tf
    from harness.export import inference
    from harness.models.resnet import preprocessing, serving

    is_trained = Store(Path(flags.output_dir).expanduser()).steps()
    source = "init_checkpoint" if flags.init_checkpoint and not is_trained else "output_dir"
    checkpoint = loading.locate(getattr(flags, source), spelling(flags, source))
    config, interface = choose_network(flags, checkpoint.describe())
    graph = serving.from_pixels(config, interface)
    with inference.restored(graph, checkpoint, spelling(flags, source)) as model:
        encoded = tf.placeholder(tf.string, [])
        size, small = interface.image_size, config.architecture.small
        pixels = preprocessing.evaluation_image(encoded, size, small)
        for path in paths:
            try:
                image = model.session.run(pixels, {encoded: image_folders.read_image(path)})
            except (image_folders.BrokenImage, tf.errors.InvalidArgumentError) as error:
                cause = "it cannot be decoded" if isinstance(error, tf.errors.OpError) else error
                raise InputError(f"--to_predict: {path}: {cause}. Give an intact image.") from None
            (probabilities,) = model.run({"input_tensor": image[None]})["probs_ref"]
            best = probabilities.argmax()
            print(best, probabilities[best], *[path] * name_each, flush=True)
