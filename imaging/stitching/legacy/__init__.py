"""The further corrections that the 48 and 64 px networks of weight formats 1 to 4 need."""

from .stages import EDIT_STAGES, REPAINT_STAGES

__all__ = ["EDIT_STAGES", "REPAINT_STAGES"]
