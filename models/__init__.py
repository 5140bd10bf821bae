"""One folder a model. This package is imported as `harness.models`."""

# The modules that hold a `MODEL`.
NAMES = (
    "bert.classify",
    "bert.squad",
    "bert.pretrain",
    "ssd.detector",
    "mask_rcnn.detector",
    "resnet.classifier",
    "convnet.classifier",
)
