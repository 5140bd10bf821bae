"""ResNet, ResNeXt and SE-ResNeXt, as NVIDIA's examples had them."""
