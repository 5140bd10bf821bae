"""SSD with a ResNet and a feature pyramid, compatible with the Object Detection API."""
