"""One folder a model. This package is imported as `harness.models`."""

# The modules that hold a `MODEL`.
NAMES = ("bert.pretrain", "resnet.classifier", "convnet.classifier")
