"""SSD's inference graph."""

from collections.abc import Sequence

from harness.compat import Tensor
from harness.models.detection import serving as detectors
from harness.models.detection.label_map import LabelMap
from harness.models.detection.records import Layout
from harness.models.ssd import inputs
from harness.models.ssd.config import SsdConfig
from harness.models.ssd.network import Ssd, detect
from harness.nn.compute import Compute
from harness.spec import Serving


def serving(config: SsdConfig, names: LabelMap | None, size: Sequence[int | None]) -> Serving:
    """Returns the `Serving` that builds SSD's inference graph, from uint8 images to detections.

    Args:
        config: The model's settings, from its pipeline.config.
        names: The class names, if they are known.
        size: The input's height and width. None allows any size in that dimension.
    """

    def from_images(images: Tensor) -> dict[str, Tensor]:
        network = Ssd(config, Compute())
        codes, logits = network.heads(network.pyramid(inputs.resized(images, config)))
        return detectors.outputs(detect(codes, logits, config))

    return detectors.detector(from_images, Layout(config.ssd.num_classes, names), config.size, size)
