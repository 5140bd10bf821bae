"""Code that SSD and Mask R-CNN share: boxes, anchors, backbones, NMS, records and metrics."""
