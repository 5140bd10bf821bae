"""Mask R-CNN's forward pass: from images to losses, or to detections and masks."""

from collections.abc import Mapping

from harness.compat import Tensor, tf
from harness.export.detections import MASKS
from harness.models.detection import serving as detectors
from harness.models.detection.nms import Detections
from harness.models.mask_rcnn import losses, roi_align, selecting, targets
from harness.models.mask_rcnn.config import Params
from harness.models.mask_rcnn.network import BOX_CROP, MaskRcnn
from harness.models.mask_rcnn.targets import Regions
from harness.nn.compute import Compute
from harness.nn.packing import Packing

# The mask head skips background regions. The number of other regions is rounded up to one of this
# many sizes, so that few shapes are compiled.
_MASK_COUNTS = 16


class ForwardPass:
    """Mask R-CNN's forward pass on one batch.

    The constructor builds the feature pyramid and the region proposals. `losses` continues from
    there for training, and `outputs` for inference.

    Args:
        network: The model's layers.
        params: The model's hyperparameters.
        compute: The precision, device and random seeds.
        images: Scaled and padded RGB images from 0 to 255.
        info: Each image's scaled height and width, 1 / scale, and original height and width, of
            shape [batch, 5].
    """

    def __init__(
        self, network: MaskRcnn, params: Params, compute: Compute, images: Tensor, info: Tensor
    ) -> None:
        self._network, self._params, self._compute, self._info = network, params, compute, info
        self.levels = network.pyramid(network.normalised(images, info))
        self.logits, self.codes = network.proposal_head(self.levels)
        self.proposals = selecting.proposals(self.logits, self.codes, info, params, compute)
        self._pyramid = roi_align.Pyramid(self.levels, compute.training)

    def losses(self, features: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Builds the box and mask heads, and returns the five weighted losses by name.

        They are the RPN's score and box losses, the box head's class and box losses, and the mask
        loss. `features` is the training batch, with the ground truth and the anchors' targets.
        """
        params, truth = self._params, (features["gt_boxes"], features["gt_classes"])
        anchor_targets = (features["score_targets"], features["box_targets"])
        score_loss, anchor_loss = losses.of_proposals(
            self.logits, self.codes, *anchor_targets, params.rpn_batch_size_per_im
        )
        regions = targets.sample_regions(
            self.proposals.boxes, *truth, params, self._compute.random_key()
        )
        wanted = (
            tf.reshape(regions.classes, [-1]),
            tf.reshape(targets.box_targets(regions, params), [-1, 4]),
        )
        class_loss, box_loss = losses.of_boxes(*self._box_head(regions.boxes), *wanted)
        mask_loss = (
            self._mask_loss(regions, features["gt_masks"])
            if params.include_mask
            else tf.constant(0.0)
        )
        return {
            "RPN score loss": score_loss,
            "RPN box loss": params.rpn_box_loss_weight * anchor_loss,
            "FastRCNN class loss": class_loss,
            "FastRCNN box loss": params.fast_rcnn_box_loss_weight * box_loss,
            "Mask loss": params.mrcnn_weight_loss_mask * mask_loss,
        }

    def detections(self) -> Detections:
        """Returns the final boxes, scores and classes, in pixels of the scaled image."""
        regions = self.proposals.boxes
        logits, codes = self._box_head(regions)
        return selecting.detections(logits, codes, regions, self._info, self._params, self._compute)

    def outputs(self, skips_padding: bool) -> dict[str, Tensor]:
        """Returns the detections and any masks, under the output names of an exported detector.

        Boxes run from 0 to 1 over the original image. With `skips_padding`, the mask head does not
        run on padding rows, which is faster but gives the graph dynamic shapes.
        """
        found, info, side = self.detections(), self._info[:, None], self._params.mrcnn_resolution
        relative = found.boxes * info[..., 2:3] / tf.tile(info[..., 3:], [1, 1, 2])
        outputs = detectors.outputs(found._replace(boxes=relative))
        if self._params.include_mask:
            classes = tf.cast(tf.reshape(found.classes, [-1]), tf.int32)
            boxes = tf.reshape(found.boxes, [-1, 4])
            columns = (boxes, roi_align.image_numbers(found.boxes), classes)
            if skips_padding:
                packing = self._packing(classes)
                logits = tf.gather(
                    self._mask_head(*(tf.gather(x, packing.rows) for x in columns)), packing.slots
                )
            else:
                logits = self._mask_head(*columns)
            masks = tf.sigmoid(logits) * tf.cast(classes > 0, tf.float32)[:, None, None]
            outputs[MASKS] = tf.reshape(masks, [-1, found.boxes.shape[1], side, side])
        return outputs

    def _box_head(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        crops = self._pyramid.crop(
            tf.reshape(boxes, [-1, 4]), roi_align.image_numbers(boxes), BOX_CROP
        )
        return self._network.box_head(crops)

    def _mask_head(self, boxes: Tensor, images: Tensor, classes: Tensor) -> Tensor:
        crops = self._pyramid.crop(boxes, images, self._params.mrcnn_resolution // 2)
        return self._network.mask_head(crops, classes)

    def _mask_loss(self, regions: Regions, masks: Tensor) -> Tensor:
        first = Regions(*(x[:, : self._params.most_foreground] for x in regions))
        flat = Regions(*(tf.reshape(x, [-1, *x.shape[2:]]) for x in first))
        rows = self._packing(flat.classes).rows
        kept, images = Regions(*(tf.gather(x, rows) for x in flat)), rows // first.boxes.shape[1]
        wanted = targets.mask_targets(kept, images, masks, self._params)
        return losses.of_masks(
            self._mask_head(kept.boxes, images, kept.classes), kept.classes, wanted
        )

    def _packing(self, classes: Tensor) -> Packing:
        counts = 1 if self._compute.whole_graph_compiled else _MASK_COUNTS
        return Packing(classes > 0, tf.size(classes), counts)
