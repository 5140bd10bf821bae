"""SSD with a ResNet and a feature pyramid, as the Object Detection API built it."""
