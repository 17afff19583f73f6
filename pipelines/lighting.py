"""The lighting controls of an insertion or a move, and the values that "auto" takes."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from ..imaging.boxes import Box, Patch, copy_image, copy_to_box
from ..imaging.filters import gaussian_blur, resample_image, resize_bilinear
from ..imaging.lighting import CastEffects, Lighting, cast_effects, estimate_camera_elevation, fit_lighting
from ..imaging.lighting.parameters import MAX_LIGHT_RADIUS, MAX_SHADOW_LENGTH
from ..imaging.placement import Placement, transform_cutout
from ..imaging.premultiplied_alpha import premultiply_patch
from ..imaging.windows import DEFAULT_FILL, Window
from ..models.effect_detector import Detection
from ..models.light_encoding import SceneLight

__all__ = [
    "LIGHTING_CONTROLS",
    "CastEffects",
    "Lighting",
    "LightingControls",
    "SceneAnalyzer",
    "cast_effects",
    "create_draft",
    "is_blank_backdrop",
    "resolve_lighting",
]

_PREVIEW_SIDE = 96
_MIN_DRAFT_OBJECT_SIZE = 320
_MAX_BLANK_DETAIL = 0.012
"""A backdrop is blank if no pixel of its preview differs from its surroundings by more: a color or a gradient."""
_WHITE_LEVEL = 253.5 / 255
_ELEVATION_OFFSETS = (8.0, 0.0, 16.0)
"""The estimate from a base's shape is low for anything that is less deep than wide."""
_MAX_FITTED_ELEVATION = 57.0
_MIN_PAINTED_OPACITY = 0.2
_MIN_PAINTED_REFLECTION = 0.22
"""The bundled model paints fainter reflections than this on matt floors too."""
_MIN_AUTO_OPACITY = 0.55
_MAX_AUTO_OPACITY = 0.62
_MAX_AUTO_LENGTH = 1.3
_PAINTED_LENGTH_FACTOR = 0.8
_PAINTED_SOFTNESS_FACTOR = 0.6
"""A small model blurs its shadow, which then fits a larger and lower light than the true one."""
_SCENE_OPACITY = 0.68
_MIN_REFLECTIVITY = 0.04


class ControlSpec(NamedTuple):
    """The range of a control, for widgets and command-line options."""

    minimum: float
    maximum: float
    step: float
    description: str


LIGHTING_CONTROLS = {
    "shadow_angle": ControlSpec(
        0, 360, 1, "Where the shadow falls, in degrees: 0 away from the camera, 90 right, 180 towards it, 270 left."
    ),
    "shadow_length": ControlSpec(0, MAX_SHADOW_LENGTH, 0.05, "The shadow's length, in object heights."),
    "shadow_softness": ControlSpec(0, 1, 0.01, "The size of the light: 0 is a point, 1 a large softbox."),
    "shadow_opacity": ControlSpec(0, 1, 0.01, "How dark the cast shadow is. At 0 only the contact shadow remains."),
    "reflection": ControlSpec(0, 1, 0.01, "The floor's reflection of the object: 0 is matt, 1 a mirror."),
    "camera_elevation": ControlSpec(0, 90, 1, "The camera's height, in degrees above the floor: 90 is a flat lay."),
}


@dataclass(frozen=True, kw_only=True)
class LightingControls:
    """The user's values for `LIGHTING_CONTROLS`. None means auto. `shadow_angle` may be any finite number."""

    shadow_angle: float | None = None
    shadow_length: float | None = None
    shadow_softness: float | None = None
    shadow_opacity: float | None = None
    reflection: float | None = None
    camera_elevation: float | None = None

    def __post_init__(self) -> None:
        for name, value in self.get_given_values().items():
            if not isinstance(value, Real) or not math.isfinite(value):
                raise ValueError(f"{name} must be a finite number, or None for auto, got {value!r}.")
            spec = LIGHTING_CONTROLS[name]
            if name != "shadow_angle" and not spec.minimum <= value <= spec.maximum:
                raise ValueError(f"{name} must be between {spec.minimum:g} and {spec.maximum:g}, got {value}.")

    def get_given_values(self) -> dict[str, float]:
        """Return the controls that are not auto, by name."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    @property
    def is_auto(self) -> bool:
        return not self.get_given_values()


@dataclass(frozen=True)
class SceneAnalyzer:
    """A model's effect detector, which takes images [1,3,size,size] and binary masks [1,1,size,size]."""

    size: int
    detect_effects: Callable[[Tensor, Tensor], Detection]

    def analyze_object(self, image: Tensor, patch: Patch) -> tuple[SceneLight, Patch]:
        """Return the light around the object `patch` on `image` [H,W,C], and its effect map as the alpha of a patch."""
        frame = Box.from_image(image)
        window = Window.from_subject(patch.box & frame, frame, self.size, patch.box.longer_side / DEFAULT_FILL)
        layer = window.project_to_grid(premultiply_patch(patch), patch.box, self.size)
        crop = window.crop_image(image) * (1 - layer[..., 3:]) + layer[..., :3]
        mask = (layer[..., 3] > 0.1 * layer[..., 3].max()).float()
        with torch.inference_mode():
            detection = self.detect_effects(crop.permute(2, 0, 1)[None], mask[None, None])
        effect_map = window.upsample_to_image(detection.effect_map[0, 0].to(image), window.visible)
        effects = Patch(window.visible, image[window.visible.slices], effect_map)
        return SceneLight.from_vector(detection.light[0].float()), effects


def _get_floor_sample(image: Tensor, patch: Patch) -> Tensor:
    """Return pixels [N,C] of `image` around the foot of `patch`."""
    frame = Box.from_image(image)
    foot = patch.box._replace(top=patch.box.bottom - 1).expand_by(patch.box.longer_side // 2 + 1) & frame
    region = frame if foot.is_empty else foot
    stride = math.ceil(region.longer_side / _PREVIEW_SIDE)
    return image[region.slices][::stride, ::stride].flatten(0, 1)


def is_blank_backdrop(image: Tensor, patch: Patch) -> bool:
    """Return whether `image` [H,W,3|4] is one color or a smooth gradient, or is transparent at the foot of `patch`."""
    if image.shape[2] == 4 and float(_get_floor_sample(image, patch)[:, 3].median()) < 0.5:
        return True
    stride = math.ceil(max(image.shape[:2]) / (6 * _PREVIEW_SIDE))
    preview = resize_bilinear(image[::stride, ::stride, :3], _PREVIEW_SIDE, _PREVIEW_SIDE)
    # The blur's mirrored border bends a gradient.
    detail = (preview - gaussian_blur(preview, 2.0))[3:-3, 3:-3]
    return float(detail.abs().max()) <= _MAX_BLANK_DETAIL


def create_draft(image: Tensor, patch: Patch) -> tuple[Tensor, Patch]:
    """Return a copy of `image` [H,W,C] and the object `patch` in it, reduced as far as a fit of the lighting allows."""
    frame = Box.from_image(image)
    step = (patch.box & frame).longer_side // _MIN_DRAFT_OBJECT_SIZE
    if step > 1:
        shape = math.ceil(frame.height / step), math.ceil(frame.width / step)
        placement = Placement(patch.box.left / step, patch.box.top / step, scale=1 / step)
        reduced = transform_cutout(patch.color, patch.alpha, placement, patch.box.scale_by(1 / step), pivot=(0, 0))
        # A faint or very thin object can vanish.
        if copy_to_box(reduced.alpha, reduced.box, Box(0, 0, *shape)).any():
            return resample_image(image, origin=(0, 0), step=(step, step), shape=shape).clamp_(0, 1), reduced
    return copy_image(image), patch


def resolve_lighting(
    image: Tensor,
    patch: Patch,
    controls: LightingControls,
    analyzer: SceneAnalyzer | None = None,
    match_mask: Tensor | None = None,
    paint_effects: Callable[[Tensor, Patch], Tensor] | None = None,
) -> Lighting:
    """Return the lighting of the object `patch` on the backdrop `image` [H,W,3|4].

    A control that is auto takes its value from the first of these that applies:

    1. a fit to the effects of the object in `match_mask` [H,W];
    2. the studio look, on a blank backdrop;
    3. the estimate of `analyzer`;
    4. a fit to the result of `paint_effects`, which adds the object and a model's effects to a `create_draft`;
    5. the studio look.
    """
    given = {name: float(value) for name, value in controls.get_given_values().items()}
    is_blank = is_blank_backdrop(image, patch)
    visible_box = patch.box & Box.from_image(image)
    is_visible = not visible_box.is_empty and bool(patch.alpha[visible_box.get_slices_in(patch.box)].any())
    reads_scene = is_visible and not is_blank and len(given) < len(LIGHTING_CONTROLS)
    if match_mask is not None:
        lighting = _match_lighting(image, match_mask, controls, None if is_blank else analyzer)
    elif reads_scene and analyzer is not None:
        lighting = _convert_scene_light(analyzer.analyze_object(image, patch)[0])
    elif reads_scene and paint_effects is not None:
        lighting = _fit_painted_lighting(paint_effects, image, patch, controls)
    else:
        lighting = _get_default_lighting(patch, is_blank=is_blank)
    is_white = float(_get_floor_sample(image, patch)[:, :3].amin(1).median()) > _WHITE_LEVEL
    lighting = replace(lighting, **given, is_studio=is_blank or is_white)  # type: ignore[arg-type]
    return replace(lighting, shadow_angle=lighting.shadow_angle % 360)


def _match_lighting(
    image: Tensor, mask: Tensor, controls: LightingControls, analyzer: SceneAnalyzer | None
) -> Lighting:
    """Fit the lighting to the effects of the object in `mask` [H,W]."""
    box = Box.from_mask(mask)
    if box.is_empty:
        raise ValueError("match_shadow is empty. Mask the object whose shadow to match, without its shadow.")
    neighbor = Patch(box, image[box.slices], mask[box.slices])
    effect_map = None if analyzer is None else analyzer.analyze_object(image, neighbor)[1]
    return fit_lighting(image, mask, _list_elevations(neighbor, controls), effect_map=effect_map)


def _list_elevations(patch: Patch, controls: LightingControls) -> list[float]:
    """Return the camera elevations that a fit should try for the object `patch`."""
    if controls.camera_elevation is not None:
        return [controls.camera_elevation]
    estimate = estimate_camera_elevation(patch)
    return [min(estimate + offset, _MAX_FITTED_ELEVATION) for offset in _ELEVATION_OFFSETS]


def _fit_painted_lighting(
    paint_effects: Callable[[Tensor, Patch], Tensor], image: Tensor, patch: Patch, controls: LightingControls
) -> Lighting:
    """Fit the lighting to the effects that `paint_effects` adds, within limits that keep the object grounded."""
    draft, draft_patch = create_draft(image, patch)
    mask = copy_to_box(draft_patch.alpha, draft_patch.box, Box.from_image(draft))
    backdrop = image if draft_patch is patch else draft.clone()
    fitted = fit_lighting(paint_effects(draft, draft_patch), mask, _list_elevations(patch, controls), backdrop=backdrop)
    if fitted.shadow_opacity < _MIN_PAINTED_OPACITY:
        return _get_default_lighting(patch, is_blank=False)
    # A model that is unsure of the light paints a long, faint average of several shadows, or a halo that fits as a
    # long shadow behind the object.
    is_unsure = fitted.shadow_opacity < _MIN_AUTO_OPACITY or math.cos(math.radians(fitted.shadow_angle)) > 0.7
    length = fitted.shadow_length * _PAINTED_LENGTH_FACTOR
    return replace(
        fitted,
        shadow_length=min(length, _MAX_AUTO_LENGTH) if is_unsure else length,
        shadow_softness=fitted.shadow_softness * _PAINTED_SOFTNESS_FACTOR,
        shadow_opacity=min(max(fitted.shadow_opacity, _MIN_AUTO_OPACITY), _MAX_AUTO_OPACITY),
        reflection=fitted.reflection if fitted.reflection >= _MIN_PAINTED_REFLECTION else 0.0,
        shadow_tint=Lighting.shadow_tint,
    )


def _get_default_lighting(patch: Patch, *, is_blank: bool) -> Lighting:
    """Return the studio look. On a floor with a texture, it takes a darker shadow to show."""
    opacity = Lighting.shadow_opacity if is_blank else _SCENE_OPACITY
    return Lighting(shadow_opacity=opacity, camera_elevation=estimate_camera_elevation(patch))


def _convert_scene_light(light: SceneLight) -> Lighting:
    """Return the lighting for the detector's estimate. An uncertain direction gives a shorter and softer shadow."""
    softness = min(math.degrees(math.atan(light.softness)) / MAX_LIGHT_RADIUS, 1.0)
    return Lighting(
        shadow_angle=light.shadow_angle,
        shadow_length=min(light.shadow_length * light.confidence, MAX_SHADOW_LENGTH),
        shadow_softness=max(softness, 0.8 * (1 - light.confidence)),
        shadow_opacity=light.key_share,
        reflection=light.reflectivity if light.reflectivity > _MIN_REFLECTIVITY else 0.0,
        camera_elevation=light.camera_pitch,
    )
