"""Scenes, datasets, losses, the training loop and evaluation."""
