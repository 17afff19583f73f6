"""Readers for public datasets and for directories of custom pairs."""
