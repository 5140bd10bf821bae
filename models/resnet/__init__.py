"""ResNet, ResNeXt and SE-ResNeXt, compatible with NVIDIA's TF1 examples."""
