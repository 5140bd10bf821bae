"""Mask R-CNN's inference graph."""

from collections.abc import Sequence

from harness.compat import Tensor, tf
from harness.models.detection import serving as detectors
from harness.models.detection.backbones import Backbone
from harness.models.detection.label_map import LabelMap
from harness.models.mask_rcnn import data, inputs
from harness.models.mask_rcnn.config import Params
from harness.models.mask_rcnn.forward import ForwardPass
from harness.models.mask_rcnn.network import MaskRcnn
from harness.nn.compute import Compute
from harness.spec import Serving


def serving(
    params: Params, backbone: Backbone, names: LabelMap | None, size: Sequence[int | None]
) -> Serving:
    """Returns the `Serving` that builds Mask R-CNN's graph from uint8 images to detections.

    The graph is for exports. It resizes the images itself, and outputs masks if the model has them.

    Args:
        params: The model's hyperparameters.
        backbone: The model's ResNet.
        names: The class names, if they are known.
        size: The input's height and width. None allows any size in that dimension.
    """

    def from_images(images: Tensor) -> dict[str, Tensor]:
        compute, (padded, info) = Compute(), inputs.fitted(images, params)
        each = tf.tile(info[None], [tf.shape(images)[0], 1])
        batch = ForwardPass(MaskRcnn(params, backbone, compute), params, compute, padded, each)
        return batch.outputs(skips_padding=False)

    usual_size = [int(side) for side in params.image_size]
    return detectors.detector(from_images, data.layout(params, names), usual_size, size)
