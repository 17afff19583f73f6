"""Fits a `Lighting` to the shadow and reflection that an object in an image already has."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from ..boxes import Box, Patch, copy_to_box
from ..color import apply_log_gain, to_log
from ..filters import compute_gradient, dilate_square, gaussian_blur, inpaint_push_pull, resize_bilinear, smoothstep
from .casting import DISPLAY_GAMMA
from .occlusion import compute_occlusion
from .parameters import MAX_LIGHT_RADIUS, Lighting, sample_light
from .proxy import ObjectProxy
from .reflections import render_reflection
from .shadows import GLOSS_SHARE, SCENE_AMBIENT_STRENGTH, render_ambient_occlusion
from .silhouette import Silhouette

_OBJECT_SIZE = 64
"""The fit runs on a copy of the image in which the object has this many pixels."""
_CONTEXT_MARGIN = 1.6
_STRIDE = 2
_SAMPLING_BLUR = 0.7
_MAP_RESOLUTION = 48
_SAMPLE_COUNT = 12
_SEARCH_ANGLES = range(0, 360, 15)
_SEARCH_LENGTHS = (0.25, 0.5, 0.8, 1.2, 1.9, 3.2)
_FIRST_SOFTNESS = 0.1
_REFINEMENT_STEPS = (1.0, 1.0, 1.0, 0.5, 0.5, 0.25)
_ANGLE_STEP = 10.0
_LENGTH_FACTOR = 1.25
_SOFTNESS_STEP = 0.16
_SOFTNESS_SHARES = (1.0, 0.75, 0.5, 0.3, 0.12)
_MIN_EDGE_SAMPLES = 12
_EDGE_BLUR = 0.5
_OUTLIER_SCALE = 0.08
"""A pixel that the fit misses by this much is half ignored: it shows a pattern, or another object."""
_FLOOR_BAND = 0.25
"""Rows within this many object sizes of the foot are taken to show the floor."""
_PLAIN_SHARE_RANGE = (0.35, 0.6)
_EVIDENCE_RADIUS = 1.8
_ATTACHMENT_RADIUS = 0.45
_ATTACHMENT_MARGIN = 1.4
_MAX_LENGTH = 4.0
_MAX_OPACITY = 0.92
_MIN_REFLECTION = 0.06
_TINT_RANGE = (0.75, 1.25)


class _Light(NamedTuple):
    angle: float
    length: float
    softness: float


@dataclass(frozen=True)
class _Geometry:
    """An object at one camera elevation, and its effects that do not depend on the key light.

    `ambient` [h,w] and `reflection` [h,w,4] are sampled at every `_STRIDE`th pixel.
    """

    proxy: ObjectProxy
    ambient: Tensor
    reflection: Tensor
    _soft_shadows: dict[_Light, Tensor] = field(default_factory=dict)

    @classmethod
    def from_patch(cls, patch: Patch, silhouette: Silhouette, camera_elevation: float, frame: Box) -> Self:
        proxy = ObjectProxy.from_silhouette(silhouette, camera_elevation, frame)
        ambient_box, ambient = render_ambient_occlusion(proxy, patch.box, is_studio=False)
        ambient *= SCENE_AMBIENT_STRENGTH
        mirror = render_reflection(proxy, patch, Lighting(reflection=0.5), patch.box)
        reflection = copy_to_box(torch.cat([mirror.color, 2 * mirror.alpha[..., None]], 2), mirror.box, patch.box)
        return cls(proxy, _subsample(copy_to_box(ambient, ambient_box, patch.box)), _subsample(reflection))

    def render_shadows(self, lights: Sequence[_Light], sample_count: int) -> Tensor:
        """Return the occlusion [L,h,w] of each of `lights`."""
        samples = [sample_light(*light[:2], light.softness * MAX_LIGHT_RADIUS, sample_count) for light in lights]
        offsets, weights = (torch.cat(values) for values in zip(*samples, strict=True))
        rows, columns = (torch.arange(length) * _STRIDE + 0.5 for length in self.ambient.shape)
        occlusion = compute_occlusion(self.proxy, offsets, rows, columns, _MAP_RESOLUTION) * weights[:, None, None]
        return occlusion.unflatten(0, (len(lights), sample_count)).sum(1)

    def get_soft_shadows(self, lights: Sequence[_Light]) -> Tensor:
        """Return `render_shadows` at `_SAMPLE_COUNT`, cached: a descent visits many lights more than once."""
        if new_lights := [light for light in lights if light not in self._soft_shadows]:
            self._soft_shadows.update(zip(new_lights, self.render_shadows(new_lights, _SAMPLE_COUNT), strict=True))
        return torch.stack([self._soft_shadows[light] for light in lights])


class _Fit(NamedTuple):
    """The best of several lights: its `shadow` [h,w], the amounts of both effects, and the residual's norm."""

    geometry: _Geometry
    light: _Light
    shadow: Tensor
    key_amount: float
    reflection_amount: float
    error: float


@dataclass(frozen=True)
class _Observation:
    """The surroundings of an object, at every `_STRIDE`th pixel.

    `color` and `floor` [h,w,3] are the image with and without the object's effects. `weights` [h,w] say how much each
    sample counts; they are at most `prior` [h,w], which is 0 on the object.
    """

    color: Tensor
    floor: Tensor
    prior: Tensor
    weights: Tensor
    is_floor_known: bool = False

    @classmethod
    def from_unknown_floor(cls, color: Tensor, is_valid: Tensor, probability: Tensor, subject: Box) -> Self:
        """Take the floor to be what is near the median color around the foot of `subject`, outside the likely effects.

        What lies behind the floor, such as a dark wall, would fit as a long shadow. So rows stop counting from the
        first one above the foot that is mostly unlike the floor, and every sample counts less with its distance.
        """
        rows = torch.arange(color.shape[0])[:, None]
        columns = torch.arange(color.shape[1])
        is_clear = is_valid & (probability < 0.3)
        is_floor = is_clear & ((rows - subject.bottom).abs() <= _FLOOR_BAND * subject.longer_side)
        median = (color[is_floor] if is_floor.any() else color.flatten(0, 1)).median(0).values
        is_plain = is_clear & ((color - median).abs().amax(2) < 1.5 * _OUTLIER_SCALE)
        floor = inpaint_push_pull(color, is_plain.float(), smoothing=16) if is_plain.any() else median.expand_as(color)

        plain_share = is_plain.sum(1, keepdim=True) / is_valid.sum(1, keepdim=True).clamp(min=1)
        row_weights = smoothstep(plain_share, *_PLAIN_SHARE_RANGE)
        row_weights[rows > subject.bottom - _FLOOR_BAND * subject.height] = 1
        row_weights = row_weights.flip(0).cummin(0).values.flip(0)
        distance = torch.hypot(2.0 * (rows - subject.bottom), columns - subject.center[1]) / subject.longer_side
        prior = is_valid * row_weights / (1 + (distance / _EVIDENCE_RADIUS) ** 4)
        return cls(color, floor, prior, prior / (1 + (_measure_chroma_change(color, floor) / _OUTLIER_SCALE) ** 2))

    def select_light(self, geometry: _Geometry, lights: Sequence[_Light], shadows: Tensor) -> _Fit:
        """Regress the change of the floor's light on each of `shadows` [L,h,w], and return the best fit."""
        floor = self.floor.clamp(min=0.05) ** DISPLAY_GAMMA
        change = ((self.color.clamp(min=0.05) ** DISPLAY_GAMMA) / floor - 1).clamp(max=1)
        reflection = geometry.reflection
        mirrored = (reflection[..., :3] ** DISPLAY_GAMMA / floor - 1).clamp(max=2) * reflection[..., 3:]
        scale = self.weights.sqrt()[..., None]
        # What the key light does not give, the ambient light does.
        fixed = (torch.stack([mirrored, change + geometry.ambient[..., None]]) * scale).flatten(1)
        keys = ((geometry.ambient - shadows) * scale[..., 0]).flatten(1)
        gram = torch.zeros(len(keys), 3, 3)
        gram[:, 1:, 1:] = fixed @ fixed.T
        gram[:, 0, 0] = 3 * keys.square().sum(1)
        gram[:, 0, 1:] = gram[:, 1:, 0] = keys @ fixed.unflatten(1, (-1, 3)).sum(2).T
        # With gram = L L^T, the regression on all the samples equals that on the three rows of L^T. The ridge keeps a
        # shadow that is mostly hidden from getting any amount that fits noise.
        factors = torch.linalg.cholesky(gram.double() + torch.eye(3) * (1 + 1e-5 * gram.amax())).mT.numpy()
        amounts, errors = zip(*(nnls(factor[:, :2], factor[:, 2]) for factor in factors), strict=True)
        best = int(np.argmin(errors))
        key, mirror = amounts[best].tolist()
        return _Fit(geometry, lights[best], shadows[best], min(key, 1.0), mirror, errors[best])

    def update_floor(self, fit: _Fit) -> Self:
        """Estimate the floor from outside the effects of `fit`, and lower the weight of what it cannot explain."""
        if self.is_floor_known:
            return self
        darkness = (fit.key_amount * fit.shadow + (1 - fit.key_amount) * fit.geometry.ambient).clamp(max=_MAX_OPACITY)
        mirror_alpha = fit.reflection_amount * fit.geometry.reflection[..., 3]
        is_clear = ~dilate_square(darkness + mirror_alpha > 0.06, 1)
        is_plain = (self.color - self.floor).abs().amax(2) < 2 * _OUTLIER_SCALE
        confidence = ((self.prior > 0) & is_clear & is_plain).float()
        floor = inpaint_push_pull(self.color, confidence, smoothing=8) if confidence.any() else self.floor
        expected = floor.lerp(fit.geometry.reflection[..., :3], mirror_alpha[..., None].clamp(max=1))
        expected = apply_log_gain(expected, (1 - darkness[..., None]).log() / DISPLAY_GAMMA)
        error = torch.minimum((expected - self.color).abs().amax(2), _measure_chroma_change(self.color, floor))
        return replace(self, floor=floor, weights=self.prior / (1 + (error / _OUTLIER_SCALE) ** 2))

    def measure_darkness(self) -> Tensor:
        """Return the share [h,w] of the floor's light that is missing."""
        luminance, floor = (values.mean(2).clamp(min=0.05) for values in (self.color, self.floor))
        return 1 - (luminance / floor) ** DISPLAY_GAMMA

    def measure_tint(self, fit: _Fit) -> tuple[float, float, float]:
        """Return each channel's darkening in the shadow, over their mean. Open sky, for one, leaves a shadow blue."""
        weights = fit.shadow * self.weights * (1 - fit.geometry.reflection[..., 3]).clamp(min=0)
        darkening = torch.tensordot(weights, to_log(self.floor) - to_log(self.color), 2).clamp(min=0) + 1
        red, green, blue = (darkening / darkening.mean()).clamp(*_TINT_RANGE).tolist()
        return red, green, blue


def fit_lighting(
    image: Tensor,
    mask: Tensor,
    camera_elevations: Sequence[float],
    *,
    effect_map: Patch | None = None,
    backdrop: Tensor | None = None,
) -> Lighting:
    """Return the lighting that best explains the surroundings of an object in `image` [H,W,3|4].

    Args:
        mask: [H,W], the object; not empty.
        camera_elevations: the candidates, the likeliest first.
        effect_map: its alpha is the probability that a pixel belongs to the object's effects.
        backdrop: `image` without the object, if that is known.
    """
    subject = Box.from_mask(mask)
    box = subject.expand_by(math.ceil(_CONTEXT_MARGIN * subject.longer_side)) & Box.from_image(image)
    zoom = _OBJECT_SIZE / subject.longer_side

    def shrink_region(values: Tensor) -> Tensor:
        if values.shape[2:] == (4,):
            values = 1 + (values[..., :3] - 1) * values[..., 3:]
        return resize_bilinear(values, math.ceil(box.height * zoom), math.ceil(box.width * zoom)).float().cpu()

    alpha = shrink_region(mask[box.slices])
    patch = Patch(Box.from_image(alpha), shrink_region(image[box.slices]), alpha)
    silhouette = Silhouette.from_patch(patch)
    frame = Box.from_image(image).shift_by(-box.top, -box.left).scale_by(zoom)
    geometries = [_Geometry.from_patch(patch, silhouette, elevation, frame) for elevation in camera_elevations]

    color = _subsample(gaussian_blur(patch.color, _SAMPLING_BLUR))
    is_valid = _subsample(dilate_square(alpha, 1) < 0.2 * alpha.max())
    if backdrop is not None:
        floor = _subsample(gaussian_blur(shrink_region(backdrop[box.slices]), _SAMPLING_BLUR))
        observation = _Observation(color, floor, prior=is_valid.float(), weights=is_valid.float(), is_floor_known=True)
    else:
        probability = torch.zeros(is_valid.shape)
        if effect_map is not None:
            probability = _subsample(shrink_region(copy_to_box(effect_map.alpha, effect_map.box, box)))
        observation = _Observation.from_unknown_floor(
            color, is_valid, probability, silhouette.box.scale_by(1 / _STRIDE)
        )

    observation, fit = _search_light(observation, geometries)
    if backdrop is None:
        fit = _limit_detached_shadow(observation, _match_edges(observation, fit))
    reflection = min(fit.reflection_amount, 1.0) if fit.reflection_amount > _MIN_REFLECTION else 0.0
    return Lighting(
        shadow_angle=fit.light.angle % 360,
        shadow_length=fit.light.length,
        shadow_softness=fit.light.softness,
        shadow_opacity=min(fit.key_amount / (1 - GLOSS_SHARE * reflection), _MAX_OPACITY),
        reflection=reflection,
        camera_elevation=camera_elevations[[geometry is fit.geometry for geometry in geometries].index(True)],
        shadow_tint=observation.measure_tint(fit),
    )


def _search_light(observation: _Observation, geometries: list[_Geometry]) -> tuple[_Observation, _Fit]:
    """Search a grid of point lights for each of `geometries`, then descend from the best ones along each parameter."""
    lights = [_Light(float(angle), length, _FIRST_SOFTNESS) for angle in _SEARCH_ANGLES for length in _SEARCH_LENGTHS]
    shadows = [
        gaussian_blur(geometry.render_shadows(lights, 1).permute(1, 2, 0), 0.8).permute(2, 0, 1)
        for geometry in geometries
    ]
    observation = observation.update_floor(observation.select_light(geometries[0], lights, shadows[0]))
    fits = [
        observation.select_light(geometry, lights, maps) for geometry, maps in zip(geometries, shadows, strict=True)
    ]
    get_error = attrgetter("error")
    for step in _REFINEMENT_STEPS:
        observation = observation.update_floor(min(fits, key=get_error))
        fits = [_refine_fit(observation, fit, step) for fit in fits]
        if step < 1:
            fits = [min(fits, key=get_error)]
    return observation, fits[0]


def _refine_fit(observation: _Observation, fit: _Fit, step: float) -> _Fit:
    lights = list(_vary_light(fit.light, step))
    return observation.select_light(fit.geometry, lights, fit.geometry.get_soft_shadows(lights))


def _match_edges(observation: _Observation, fit: _Fit) -> _Fit:
    """Give `fit` the edge sharpness and the darkness of the observed shadow.

    Least squares hides errors of the proxy's shape by blurring and lightening the shadow. These two statistics do not
    depend on exact alignment.
    """
    darkness = observation.measure_darkness()
    is_clean = (observation.weights > 0.3 * observation.prior) & (
        fit.reflection_amount * fit.geometry.reflection[..., 3] < 0.03
    )
    is_clean &= ~dilate_square(observation.prior == 0, 2)
    is_core = is_clean & (fit.shadow > 0.5)
    is_edge = is_clean & ((fit.shadow - 0.5).abs() < 0.3)
    is_far = is_clean & (fit.shadow == 0)
    if min(is_core.sum(), is_edge.sum(), is_far.sum()) < _MIN_EDGE_SAMPLES or min(darkness.shape) < 2:
        return fit

    def measure_steepness(values: Tensor) -> Tensor:
        return dilate_square(torch.hypot(*compute_gradient(values)), 1)

    contrast = float((darkness - (1 - fit.key_amount) * fit.geometry.ambient)[is_core].quantile(0.7))
    steepness = measure_steepness(darkness)
    observed = (steepness[is_edge].median() ** 2 - steepness[is_far].median() ** 2).clamp(min=0).sqrt()
    lights = [fit.light._replace(softness=fit.light.softness * share) for share in _SOFTNESS_SHARES]
    shadows = fit.geometry.get_soft_shadows(lights)
    amounts = [max(contrast / max(float(shadow[is_core].quantile(0.7)), 0.5), fit.key_amount) for shadow in shadows]
    errors = [
        abs(float(amount * measure_steepness(gaussian_blur(shadow, _EDGE_BLUR))[is_edge].median() - observed))
        for amount, shadow in zip(amounts, shadows, strict=True)
    ]
    best = int(np.argmin(errors))
    return fit._replace(light=lights[best], shadow=shadows[best], key_amount=amounts[best])


def _limit_detached_shadow(observation: _Observation, fit: _Fit) -> _Fit:
    """Lighten a shadow that the image does not show near the foot: the fit has then found some other dark thing."""
    silhouette = fit.geometry.proxy.silhouette
    rows, columns = (torch.arange(length) * _STRIDE + 0.5 for length in fit.shadow.shape)
    u, v = silhouette.convert_to_units(rows[:, None], columns)
    distance = torch.hypot((u.abs() - silhouette.width / 2).clamp(min=0), v / fit.geometry.proxy.camera.sine)
    is_near = (distance < _ATTACHMENT_RADIUS) & (fit.shadow > 0.5) & (observation.prior > 0)
    if is_near.sum() < _MIN_EDGE_SAMPLES:
        return fit
    darkness = float(observation.measure_darkness()[is_near].quantile(0.7).clamp(min=0))
    return fit._replace(key_amount=min(fit.key_amount, _ATTACHMENT_MARGIN * darkness))


def _vary_light(light: _Light, step: float) -> Iterator[_Light]:
    """Yield `light`, and its neighbors at `step` along each parameter."""
    yield light
    for signed_step in (-step, step):
        yield light._replace(angle=light.angle + signed_step * _ANGLE_STEP)
        yield light._replace(length=min(light.length * _LENGTH_FACTOR**signed_step, _MAX_LENGTH))
        yield light._replace(softness=min(max(light.softness + signed_step * _SOFTNESS_STEP, 0.01), 1.0))


def _measure_chroma_change(color: Tensor, floor: Tensor) -> Tensor:
    """Return how far `color` [h,w,3] is from every darkened copy of `floor`."""
    gain = ((color * floor).sum(2) / floor.square().sum(2).clamp(min=1e-4)).clamp(max=1)
    return (color - floor * gain[..., None]).abs().amax(2)


def _subsample(values: Tensor) -> Tensor:
    return values[::_STRIDE, ::_STRIDE].contiguous()
