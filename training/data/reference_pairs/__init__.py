"""Generated reference pairs for GENIE: one patterned object in two poses, lights and backgrounds."""
