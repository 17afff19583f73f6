"""Public checkpoints: the registry of families, and how each is downloaded and converted to a weight file."""
