"""What the detectors share: boxes, anchors, matching, backbones, FPN, NMS, records and scores."""
