"""Adapters that load, encode, sample and decode with ComfyUI or diffusers."""
