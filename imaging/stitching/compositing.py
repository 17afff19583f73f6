"""Composites an inserted object over the relit background."""

from torch import Tensor

from .context import EditContext


def composite_object(context: EditContext, pixels: Tensor) -> None:
    """Restore the inserted object's own pixels, exactly, in the region's `pixels`."""
    context.get_object_pixels(pixels).lerp_(context.objects.pixels, context.objects.alpha[..., None])
