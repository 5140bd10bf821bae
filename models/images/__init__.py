"""Code that the image models share: reading images and data sets, augmentation and metrics."""
