"""Replaces a masked region with a reference: as an object, a garment, a label or a material, or by the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from ..imaging import Box, Cutout
from ..imaging.boxes import Patch, copy_image, copy_to_box, is_mask_empty
from ..imaging.cutouts import frame_on_white
from ..imaging.filters import dilate_square, gaussian_blur, label_components
from ..imaging.harmonization import match_color
from ..imaging.lighting.fitting import fit_lighting
from ..imaging.replacement.garments import map_garment
from ..imaging.replacement.labels import map_label
from ..imaging.replacement.materials import map_material
from ..imaging.replacement.objects import fill_behind_object, find_fill_box, fit_object
from ..imaging.replacement.references import ReferenceKind, classify_reference, cut_from_backdrop, extend_colors
from ..imaging.replacement.shading import apply_shading, estimate_shading
from ..imaging.replacement.silhouettes import get_solid_box, limit_size
from ..imaging.replacement.surfaces import (
    WORKING_SIDE,
    Surface,
    bend_with_folds,
    create_surface_patch,
    render_texture,
)
from . import edits, notices
from .canvas import Canvas, TransparentCanvas, UndoableCanvas
from .editors import GenieEditor
from .insertion import Inserter, clip_patch
from .lighting import Lighting, LightingControls, create_draft, resolve_lighting
from .progress import Progress
from .removal import Remover
from .results import Edit
from .types import CropEditor, EditOptions
from .window_runner import WindowRunner

type Alignment = Literal["auto", "object", "garment", "label", "material", "model"]
ALIGNMENTS: tuple[Alignment, ...] = get_args(Alignment.__value__)
MIN_MATERIAL_SCALE = 0.01
MAX_MATERIAL_SCALE = 10.0

_MAX_COARSE_SIZE = 96
"""A model with windows of at most this many pixels is too coarse for its output to be used as pixels."""
_GENIE_OPTIONS = ("cfg", "steps", "fast", "shape_control", "reference_strength", "sam", "arsm", "paf")
_CLUSTER_GAP = 0.08
"""Parts of a mask are one region if their gap is under twice this share of the largest part's size."""
_PREVIEW_SIDE = 256
_DEEP_SHADOW_OPACITY = 0.65
_SURFACE_COLOR_MATCH = 0.7
_OBJECT_COLOR_MATCH = 0.4


@dataclass(frozen=True, kw_only=True)
class ReplaceOptions:
    """How a reference is laid over the masked region.

    Attributes:
        alignment: what the reference is. "model" uses the model's own output.
        keep_shading: whether the old folds, shadows and highlights carry over. None: on surfaces.
        material_scale: a tile's width as a fraction of the region's. It implies the alignment "material".
    """

    alignment: Alignment = "auto"
    keep_shading: bool | None = None
    material_scale: float | None = None

    def __post_init__(self) -> None:
        if self.alignment not in ALIGNMENTS:
            raise ValueError(f"alignment must be one of {ALIGNMENTS}, got {self.alignment!r}.")
        if self.keep_shading not in (None, True, False):
            raise ValueError(f"keep_shading must be True, False or None, got {self.keep_shading!r}.")
        if self.material_scale is None:
            return
        if not MIN_MATERIAL_SCALE <= self.material_scale <= MAX_MATERIAL_SCALE:
            raise ValueError(
                f"material_scale must be in [{MIN_MATERIAL_SCALE}, {MAX_MATERIAL_SCALE}], got {self.material_scale}."
            )
        if self.alignment not in ("auto", "material"):
            raise ValueError(f"material_scale needs the alignment 'material' or 'auto', got {self.alignment!r}.")


class _Region(NamedTuple):
    """The `mask` [h,w] of one region, within `box` of the photo."""

    box: Box
    mask: Tensor

    def expand_to_frame(self, frame: Box) -> Tensor:
        return self.mask if self.box == frame else copy_to_box(self.mask, self.box, frame)


@dataclass(frozen=True)
class Replacer:
    """The `editor` that repaints, and a function that loads the editor that removes and inserts objects."""

    editor: CropEditor
    options: EditOptions
    replace_options: ReplaceOptions
    get_object_editor: Callable[[], CropEditor]

    def replace_region(self, canvas: Canvas, mask: Tensor, reference: Cutout | None, progress: Progress) -> Edit:
        """Replace `mask` [H,W]. Only an inpainter needs no `reference`."""
        if is_mask_empty(mask):
            return canvas.to_edit(notices.NO_MASK)
        alignment = "material" if self.replace_options.material_scale else self.replace_options.alignment
        if alignment == "model" or (alignment == "auto" and (reference is None or self._prefers_model())):
            self._repaint_with_model(canvas, mask, reference, progress)
            return canvas.to_edit()
        if reference is None:
            raise ValueError(f"reference is required with the alignment {alignment!r}.")

        cutout = cut_from_backdrop(reference)
        regions = _split_regions(mask)
        kind = alignment
        if kind == "auto":
            kind = classify_reference(
                reference, cutout, Surface.from_image(canvas.image, regions[0].expand_to_frame(canvas.frame))
            )
            if kind == "object" and isinstance(self.get_object_editor(), GenieEditor):
                # Without weights that remove, only the masked pixels can change.
                self._repaint_with_model(canvas, mask, reference, progress)
                return canvas.to_edit()
        if kind == "material":
            self._cover_surface(canvas, mask, reference, kind)
            progress.report_step(1, 1)
            return canvas.to_edit()
        for region, region_progress in zip(regions, progress.split_evenly(len(regions)), strict=True):
            region_mask = region.expand_to_frame(canvas.frame)
            if kind == "object":
                self._swap_object(canvas, region_mask, cutout, region_progress)
            else:
                self._cover_surface(canvas, region_mask, cutout if kind == "garment" else reference, kind)
                region_progress.report_step(1, 1)
        return canvas.to_edit()

    def _prefers_model(self) -> bool:
        """Whether the model's output is fine enough to keep, or the user has set one of its options."""
        is_coarse = isinstance(self.editor, GenieEditor) and self.editor.size <= _MAX_COARSE_SIZE
        defaults = EditOptions()
        return not is_coarse or any(getattr(self.options, name) != getattr(defaults, name) for name in _GENIE_OPTIONS)

    def _repaint_with_model(self, canvas: Canvas, mask: Tensor, reference: Cutout | None, progress: Progress) -> None:
        surface = Surface.from_image(canvas.image, mask)
        old_shading = surface.shading if self.replace_options.keep_shading else None
        reference_image = None if reference is None else frame_on_white(reference)
        WindowRunner(canvas, self.editor, self.options).repaint_region(mask, progress, reference=reference_image)
        if old_shading is not None:
            color = _exchange_shading(surface, surface.pixels, surface.mask)
            canvas.apply_fill(Patch(surface.box, color, surface.mask), surface.mask, is_replacement=True)

    def _cover_surface(self, canvas: Canvas, mask: Tensor, reference: Cutout, kind: ReferenceKind) -> None:
        surface = Surface.from_image(canvas.image, mask)
        keep_shading = self.replace_options.keep_shading in (None, True)
        if keep_shading:
            color = _adapt_color(reference.color, reference.alpha, canvas.pixels, mask, _SURFACE_COLOR_MATCH)
            reference = replace(reference, color=color)
        if kind == "garment":
            mapping = map_garment(surface, reference)
        elif kind == "label":
            mapping = map_label(surface, reference)
        else:
            slices = get_solid_box(reference.alpha).slices
            swatch = extend_colors(reference.color[slices], reference.alpha[slices])
            mapping = map_material(surface, swatch, self.replace_options.material_scale)
        if mapping.is_flat:
            surface = replace(surface, kind="scenery" if kind == "material" else "rigid")
        elif keep_shading:
            mapping = replace(mapping, coordinates=bend_with_folds(mapping.coordinates, surface))
        patch = create_surface_patch(surface, render_texture(surface, mapping, keep_shading))
        canvas.apply_fill(patch, surface.mask, is_replacement=True)

    def _swap_object(self, canvas: Canvas, mask: Tensor, cutout: Cutout, progress: Progress) -> None:
        editor = self.get_object_editor()
        if isinstance(editor, GenieEditor):
            raise ValueError(
                "The alignment 'object' needs CrimEdit weights to remove the old object, and this pipeline has only "
                "GENIE's. Use the bundled weights, or another alignment."
            )
        options = EditOptions(seed=self.options.seed, guidance=self.options.guidance, effects=self.options.effects)
        patch, has_same_outline = fit_object(mask, cutout, canvas.frame.expand_by(canvas.frame.longer_side // 4))
        patch = replace(patch, color=_adapt_color(patch.color, patch.alpha, canvas.pixels, mask, _OBJECT_COLOR_MATCH))
        if self.replace_options.keep_shading:
            patch = _shade_like_surface(patch, Surface.from_image(canvas.image, mask))
        remover = Remover(editor, options)
        if has_same_outline and not isinstance(canvas, TransparentCanvas):
            # The real shadows and reflections fit the new object, so they stay.
            box = find_fill_box(mask, patch)
            cleared = UndoableCanvas(canvas.image)
            remover.remove_objects(cleared, mask, progress)
            background = copy_image(cleared.image[box.slices][..., :3])
            cleared.undo_changes()
            canvas.apply_fill(fill_behind_object(canvas.image, background, mask, patch), mask[box.slices])
            canvas.paste_object(clip_patch(patch, canvas.frame))
            return
        old_box = Box.from_mask(mask)
        old_object = Patch(old_box, canvas.pixels[old_box.slices].clone(), mask[old_box.slices])
        original, _ = create_draft(canvas.pixels, old_object)
        edits.remove_object(canvas, mask, remover, progress)
        lighting = _fit_removed_lighting(original, canvas.pixels, old_object)
        Inserter(editor, options).insert_with_lighting(canvas, patch, lighting)


def _adapt_color(color: Tensor, alpha: Tensor, image: Tensor, mask: Tensor, amount: float) -> Tensor:
    """Move `color` [h,w,3] by `amount` towards the exposure and the white point of `image` [H,W,C]."""
    stride = math.ceil(max(mask.shape) / _PREVIEW_SIDE)
    preview = image[::stride, ::stride].clone()
    # The hue of the replaced region is its own and not the light's, so only its brightness counts.
    colors = preview[..., :3]
    colors.lerp_(colors.amax(2, keepdim=True).expand_as(colors), mask[::stride, ::stride, None])
    return color.lerp(match_color(color, alpha, preview), amount)


def _fit_removed_lighting(original: Tensor, cleared: Tensor, old_object: Patch) -> Lighting:
    """Fit the light to what a removal took out of the draft `original`, so that a dark backdrop is no shadow."""
    bounded = resolve_lighting(cleared, old_object, LightingControls(), paint_effects=lambda *_: original)
    # Those bounds suit a faint shadow. A deep one is clear evidence, and is matched as it is.
    backdrop, draft_object = create_draft(cleared, old_object)
    mask = copy_to_box(draft_object.alpha, draft_object.box, Box.from_image(backdrop))
    fitted = fit_lighting(original, mask, [bounded.camera_elevation], backdrop=backdrop)
    return replace(fitted, reflection=bounded.reflection) if fitted.shadow_opacity > _DEEP_SHADOW_OPACITY else bounded


def _split_regions(mask: Tensor) -> list[_Region]:
    """Return the separate regions of `mask` [H,W], largest first. The parts of a garment behind an arm are one."""
    box = Box.from_mask(mask)
    is_masked = limit_size(mask[box.slices], _PREVIEW_SIDE) > 0
    largest_area = label_components(is_masked)[0][is_masked].bincount().max()
    labels, label_count = label_components(dilate_square(is_masked, round(_CLUSTER_GAP * float(largest_area.sqrt()))))
    if label_count == 1:
        return [_Region(Box.from_image(mask), mask)]
    row_cells = torch.arange(box.height) * labels.shape[0] // box.height
    column_cells = torch.arange(box.width) * labels.shape[1] // box.width
    regions = []
    for label in labels[is_masked].bincount(minlength=label_count + 1)[1:].argsort(descending=True, stable=True) + 1:
        is_labeled = labels == label
        cells = Box.from_mask(is_labeled)
        top, bottom = torch.searchsorted(row_cells, torch.tensor([cells.top, cells.bottom])).tolist()
        left, right = torch.searchsorted(column_cells, torch.tensor([cells.left, cells.right])).tolist()
        region_box = Box(top, left, bottom, right).shift_by(box.top, box.left)
        region_mask = mask[region_box.slices] * is_labeled[row_cells[top:bottom]][:, column_cells[left:right]]
        if region_mask.any():
            regions.append(_Region(region_box, region_mask))
    return regions


def _exchange_shading(surface: Surface, color: Tensor, alpha: Tensor) -> Tensor:
    """Return `color` [H,W,3], which covers `alpha` [H,W] of the surface's box, with the surface's shading.

    The broad shading that `color` already has is removed, so that the two do not add up.
    """
    own = estimate_shading(limit_size(color, WORKING_SIDE), limit_size(alpha, WORKING_SIDE)).log_gain
    log_gain = surface.shading.log_gain - gaussian_blur(own, 0.04 * max(own.shape))
    return apply_shading(color, surface.upsample_rows(log_gain, 0, surface.box.height))


def _shade_like_surface(patch: Patch, surface: Surface) -> Patch:
    box = surface.box | patch.box
    widened = replace(
        surface,
        box=box,
        pixels=copy_to_box(surface.pixels, surface.box, box),
        mask=copy_to_box(surface.mask, surface.box, box),
    )
    alpha = copy_to_box(patch.alpha, patch.box, box)
    return Patch(box, _exchange_shading(widened, copy_to_box(patch.color, patch.box, box), alpha), alpha)
