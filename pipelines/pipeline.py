"""`EditPipeline`, the only path from a photo to a result."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch

from ..imaging import (
    Anchor,
    MaskPolarity,
    Placement,
    normalize_mask,
    prepare_cutout,
    prepare_object_mask,
    prepare_reference_cutout,
    resolve_placement,
)
from ..imaging.boxes import copy_image
from ..imaging.mask_holes import fill_object_holes
from ..imaging.object_masks import is_mask_inverted, select_main_components
from ..models.config import Kind, Task
from ..samplers.backend import Backend
from . import edits, notices
from .canvas import Canvas, create_canvas
from .editors import BackendEditor, CrimEditEditor, GenieEditor, require_task
from .effect_masks import find_effect_mask
from .inpainting import wrap_inpainter
from .inputs import ImageInput, LoadedImage, MaskInput, load_image, load_mask, load_source_image
from .insertion import Inserter
from .lighting import LIGHTING_CONTROLS, LightingControls
from .progress import Progress, ProgressCallback
from .removal import Remover
from .replacement import Alignment, ReplaceOptions, Replacer
from .results import Edit, EditResult, EffectMasks
from .types import CropEditor, EditOptions, Inpainter

if TYPE_CHECKING:
    from .selection import ObjectSelector


class EditPipeline:
    """Removes, inserts and moves objects with their shadows and reflections, and repaints regions from a reference.

    Images and masks are PIL images, arrays, tensors or paths. Arrays and tensors are [H,W,C] or [H,W], in uint8,
    uint16, or floats from 0 to 1. Inputs are never modified. Every edit also takes:

    - `protect`: a mask of pixels that must not change. A pasted object goes behind it.
    - `progress`: called with the completed fraction, from 0 to 1. An exception raised in it cancels the edit.
    - the fields of `EditOptions` as keywords, such as `seed`, `steps`, `guidance` and `effects`.
    """

    def __init__(self, editor: CropEditor | None = None, reference_editor: CropEditor | None = None) -> None:
        """`editor` removes, inserts and moves. `reference_editor` replaces; by default `editor` does that too."""
        self._editors: dict[Kind, CropEditor | None] = {"CrimEdit": editor, "GENIE": reference_editor or editor}
        self._load_backend: Callable[[Kind], Backend] | None = None
        self._selector: ObjectSelector | None = None
        self._device: torch.device | str = "cpu"

    @classmethod
    def from_backend(cls, backend: Backend) -> Self:
        """A pipeline on loaded CrimEdit or GENIE weights."""
        return cls(_create_editor(backend))

    @classmethod
    def from_pretrained(
        cls,
        weights: str | os.PathLike[str] | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        """Load `weights`: an installed family's name or a file's path. Nothing is downloaded.

        By default the bundled CrimEdit and GENIE weights are used, and each is loaded when an edit first needs it.
        """
        load_backend = partial(_load_pretrained_backend, weights, device, dtype)
        pipeline = cls() if weights is None else cls.from_backend(load_backend("CrimEdit"))
        pipeline._load_backend = load_backend
        pipeline._device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        return pipeline

    def require_task(self, task: Task) -> CropEditor:
        """Load and return the editor for `task`. Raises ValueError if the weights cannot do it."""
        editor = self._get_editor("GENIE" if task == "replace" else "CrimEdit")
        if isinstance(editor, BackendEditor):
            require_task(editor.config, task)
        return editor

    def remove_object(
        self,
        image: ImageInput,
        mask: MaskInput,
        *,
        mask_marks: MaskPolarity = "auto",
        inpainter: Inpainter | None = None,
        protect: MaskInput | None = None,
        progress: ProgressCallback | None = None,
        **options: Any,
    ) -> EditResult[Any]:
        """Remove the objects that are white in `mask`, with their shadows and reflections.

        Args:
            mask: leave the shadows unmasked. A list of masks is merged.
            mask_marks: what is white in `mask`. "auto" is "object", but refuses a mask that looks inverted.
            inpainter: another model, which paints what was behind the objects.
        """
        edit_options = EditOptions(**options)
        photo = load_image(image)
        object_mask = prepare_object_mask(load_mask(mask, photo.pixels), photo.pixels, mask_marks)
        remover = Remover(self.require_task("remove"), edit_options, inpainter)
        edit = edits.remove_object(_create_canvas(photo, protect), object_mask, remover, Progress(progress))
        return _create_result(edit, photo, progress)

    def insert_object(
        self,
        image: ImageInput,
        cutout: ImageInput,
        *,
        cutout_mask: MaskInput | None = None,
        mask_marks: MaskPolarity = "auto",
        x: float = 0,
        y: float = 0,
        scale: float = 1,
        rotation: float = 0,
        flip: bool = False,
        fit: float | None = None,
        anchor: Anchor = "corner",
        match_shadow: MaskInput | None = None,
        harmonize: float = 0,
        protect: MaskInput | None = None,
        progress: ProgressCallback | None = None,
        **options: Any,
    ) -> EditResult[Any]:
        """Paste `cutout` and give it shadows and reflections.

        Args:
            cutout_mask: selects the object in a `cutout` without transparency.
            mask_marks: what is white in `cutout_mask`.
            x, y: where the `anchor` lands, in pixels.
            scale, rotation, flip: about the object's center. `rotation` is in degrees, clockwise.
            fit: the fraction of the photo's height or width that the object spans, before `scale`.
            anchor: "corner" is the cut-out's top left corner, and "foot" the middle of the object's bottom edge.
                With "center", `x` and `y` are the offset of the object's center from the photo's.
            match_shadow: the mask of an object in `image` whose shadow the new one should match.
            harmonize: from 0 to 1, how far the object's color, focus and grain follow the scene's.
            options: also the fields of `LightingControls`, such as `shadow_angle` and `reflection`.
        """
        photo = load_image(image)
        inserter = self._create_inserter(photo, match_shadow, harmonize, options)
        source = load_source_image(cutout, "cutout", photo)
        source_mask = None if cutout_mask is None else load_mask(cutout_mask, source.pixels, "cutout_mask")
        prepared = prepare_cutout(source.pixels, source_mask, mask_marks)
        canvas = _create_canvas(photo, protect)
        placement = Placement(x, y, scale=scale, rotation=rotation, flip=flip)
        placement = resolve_placement(placement, prepared.alpha, canvas.frame, fit=fit, anchor=anchor)
        edit = edits.insert_object(canvas, prepared, placement, inserter, Progress(progress))
        return _create_result(replace(edit, placement=placement), photo, progress, *source.notices, *prepared.notices)

    def move_object(
        self,
        image: ImageInput,
        mask: MaskInput,
        *,
        dx: float = 0,
        dy: float = 0,
        scale: float = 1,
        rotation: float = 0,
        flip: bool = False,
        match_shadow: MaskInput | None = None,
        harmonize: float = 0,
        mask_marks: MaskPolarity = "auto",
        remover: "EditPipeline | None" = None,
        inpainter: Inpainter | None = None,
        protect: MaskInput | None = None,
        progress: ProgressCallback | None = None,
        **options: Any,
    ) -> EditResult[Any]:
        """Move the object that is white in `mask` by `dx` and `dy` pixels, and its shadows and reflections with it.

        Args:
            scale, rotation, flip, match_shadow, harmonize, options: as in `insert_object`.
            mask_marks, inpainter: as in `remove_object`.
            remover: a pipeline with other weights, which clears the old position.
        """
        placement = Placement(dx, dy, scale=scale, rotation=rotation, flip=flip)
        photo = load_image(image)
        object_mask = prepare_object_mask(load_mask(mask, photo.pixels), photo.pixels, mask_marks)
        inserter = self._create_inserter(photo, match_shadow, harmonize, options)
        edit = edits.move_object(
            _create_canvas(photo, protect),
            object_mask,
            placement,
            remover=Remover((remover or self).require_task("remove"), inserter.options, inpainter),
            inserter=inserter,
            progress=Progress(progress),
        )
        return _create_result(replace(edit, placement=placement), photo, progress)

    def replace_region(
        self,
        image: ImageInput,
        mask: MaskInput,
        reference: ImageInput | None = None,
        *,
        reference_mask: MaskInput | None = None,
        alignment: Alignment = "auto",
        keep_shading: bool | None = None,
        material_scale: float | None = None,
        mask_marks: MaskPolarity = "auto",
        inpainter: Inpainter | None = None,
        protect: MaskInput | None = None,
        progress: ProgressCallback | None = None,
        **options: Any,
    ) -> EditResult[Any]:
        """Repaint the region that is white in `mask` so that it looks like `reference`.

        Args:
            reference: required, unless an `inpainter` paints from its prompt.
            reference_mask: selects the object in a `reference` without transparency.
            mask_marks: what is white in `reference_mask`.
            alignment: what `reference` is: an "object", a "garment", a "label" or a "material". "model" takes the
                model's own prediction.
            keep_shading: whether the old surface's folds, shadows and highlights are carried over. None is auto.
            material_scale: tiles `reference`; a tile's width as a fraction of the region's.
            inpainter: another model, which paints instead of GENIE.
        """
        replace_options = ReplaceOptions(alignment=alignment, keep_shading=keep_shading, material_scale=material_scale)
        edit_options = EditOptions(**options)
        photo = load_image(image)
        region_mask = normalize_mask(load_mask(mask, photo.pixels), photo.pixels)
        input_notices = [notices.BACKGROUND_REPAINTED] if is_mask_inverted(region_mask) else []
        if not input_notices:
            fill_object_holes(region_mask, photo.pixels)
        cutout = None
        if reference is not None:
            source = load_source_image(reference, "reference", photo)
            source_mask = None if reference_mask is None else load_mask(reference_mask, source.pixels, "reference_mask")
            cutout = prepare_reference_cutout(source.pixels, source_mask, mask_marks)
            input_notices += [*source.notices, *cutout.notices]
        editor = self.require_task("replace") if inpainter is None else wrap_inpainter(inpainter)
        replacer = Replacer(editor, edit_options, replace_options, partial(self._get_editor, "CrimEdit"))
        canvas = _create_canvas(photo, protect)
        edit = replacer.replace_region(canvas, select_main_components(region_mask), cutout, Progress(progress))
        return _create_result(edit, photo, progress, *input_notices)

    def detect_effects(
        self,
        image: ImageInput,
        mask: MaskInput,
        *,
        mask_marks: MaskPolarity = "auto",
        progress: ProgressCallback | None = None,
    ) -> EffectMasks[Any]:
        """Mask the shadows and reflections of the objects that are white in `mask`, erring towards covering them."""
        photo = load_image(image)
        object_mask = prepare_object_mask(load_mask(mask, photo.pixels), photo.pixels, mask_marks)
        editor = self.require_task("remove")
        effect_mask = find_effect_mask(create_canvas(photo.pixels), object_mask, editor, Progress(progress))
        return EffectMasks(
            effect_mask=photo.image_format.convert_mask(effect_mask * (1 - object_mask)),
            combined_mask=photo.image_format.convert_mask(torch.maximum(effect_mask, object_mask)),
            notices=(*photo.notices, *(() if object_mask.any() else (notices.NO_EFFECT_MASK,))),
        )

    def select_object(
        self,
        image: ImageInput,
        points: Iterable[Sequence[float]] = (),
        *,
        exclude: Iterable[Sequence[float]] = (),
        box: Sequence[float] | None = None,
        download: bool = False,
    ) -> Any:
        """Segment one object with SAM 2.1, and return its soft mask in the type of `image`.

        Args:
            points: (x, y) pixels on the object.
            exclude: (x, y) pixels that are not on it.
            box: (x0, y0, x1, y1) around it.
            download: whether to download the segmenter's weights if they are not installed.
        """
        from ..models.pretrained.install import get_weights_directory
        from .selection import SelectionPrompt, load_selector

        prompt = SelectionPrompt(
            points=tuple((x, y) for x, y in points),
            exclude=tuple((x, y) for x, y in exclude),
            box=None if box is None else (box[0], box[1], box[2], box[3]),
        )
        if prompt.is_empty:
            raise ValueError("select_object needs points or a box, got neither.")
        photo = load_image(image)
        if self._selector is None:
            self._selector = load_selector([get_weights_directory()], device=self._device, download=download)
        return photo.image_format.convert_mask(self._selector.select_object(photo.pixels, prompt))

    def _create_inserter(
        self, photo: LoadedImage, match_shadow: MaskInput | None, harmonize: float, options: dict[str, Any]
    ) -> Inserter:
        controls = LightingControls(**{name: value for name, value in options.items() if name in LIGHTING_CONTROLS})
        edit_options = EditOptions(**{name: value for name, value in options.items() if name not in LIGHTING_CONTROLS})
        match_mask = None
        if match_shadow is not None:
            match_mask = prepare_object_mask(load_mask(match_shadow, photo.pixels, "match_shadow"), photo.pixels)
        # Carried and cast effects need no model that inserts, so the inserter checks that only before it paints.
        editor = self._get_editor("CrimEdit")
        if isinstance(editor, GenieEditor):
            require_task(editor.config, "insert")
        return Inserter(editor, edit_options, controls=controls, match_mask=match_mask, harmonize=harmonize)

    def _get_editor(self, kind: Kind) -> CropEditor:
        editor = self._editors[kind]
        if editor is None:
            if self._load_backend is None:
                raise ValueError(f"This pipeline has no {kind} editor. Use EditPipeline.from_pretrained().")
            editor = self._editors[kind] = _create_editor(self._load_backend(kind))
        return editor


def _create_editor(backend: Backend) -> CropEditor:
    return GenieEditor(backend) if backend.config.kind == "GENIE" else CrimEditEditor(backend)


def _load_pretrained_backend(
    weights: str | os.PathLike[str] | None, device: torch.device | str | None, dtype: torch.dtype | None, kind: Kind
) -> Backend:
    """Load `weights`, or the bundled weights of `kind`. The backend is the one import from a higher layer."""
    from ..backends.diffusers.backend import DiffusersBackend
    from ..models.pretrained.install import find_weights

    path = find_weights(None if weights is None else os.fspath(weights), kind)
    return DiffusersBackend.from_file(path, device=None if device is None else torch.device(device), dtype=dtype)


def _create_canvas(photo: LoadedImage, protect: MaskInput | None) -> Canvas:
    protect_mask = (
        None if protect is None else normalize_mask(load_mask(protect, photo.pixels, "protect"), photo.pixels)
    )
    return create_canvas(copy_image(photo.pixels) if photo.is_shared else photo.pixels, protect_mask)


def _create_result(
    edit: Edit, photo: LoadedImage, progress: ProgressCallback | None, *input_notices: str
) -> EditResult[Any]:
    if progress is not None:
        progress(1.0)
    return EditResult(replace(edit, notices=(*edit.notices, *photo.notices, *input_notices)), photo.image_format)
