"""One folder a model. This package is imported as `harness.models`."""

# The modules that hold a `MODEL`.
NAMES = ("bert.classify", "bert.squad", "bert.pretrain", "resnet.classifier", "convnet.classifier")
