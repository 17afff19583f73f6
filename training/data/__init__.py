"""Training data: dataset readers, generated scenes, augmentation and batch sources."""
