"""Node schemas."""
