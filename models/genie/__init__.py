"""The modules that GENIE adds to a target UNet and a reference UNet."""
