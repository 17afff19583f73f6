"""Scores edits against their ground truth."""
