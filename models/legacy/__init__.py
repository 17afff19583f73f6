"""The `patch_unet` architecture: the 64 px CrimEdit networks of weight formats 1 to 4, and the bundled GENIE model.

This code is frozen. Its results and its modules' attribute names, which are tensor keys, must not change.
"""
