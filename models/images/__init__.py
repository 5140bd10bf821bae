"""What the image models share: finding small data sets, augmentation and scoring."""
