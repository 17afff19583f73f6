"""Estimates the color drift that a model adds to its prediction."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..filters import compute_distance, compute_gradient, gaussian_blur, inpaint_push_pull, resize_image, smoothstep
from .context import GridView

_FIT_SIZE = 64
_MIN_SAMPLE_COUNT = 16
_FIT_ITERATIONS = 8
_RIDGE = (1e-9, 1e-4, 1e-4, 1e-3, 1e-3, 1e-3)
"""Penalties on the offset, slopes and color terms. They stop a plain wall from recoloring a fill of other colors."""

_BOUNDARY_HALF_WIDTH = 4
"""In cells: a drift's step lies within this distance of the boundary of the hole, which is wider than the mask."""
_MAX_HOLE_DRIFT = 0.1
"""A larger step around the hole is something that the model meant to paint."""


class DriftSamples(NamedTuple):
    """The regression `terms` [n,n,6] of each cell, and the `design` [k,6] and `target` [k,3] of the fit, on the CPU."""

    terms: Tensor
    design: Tensor
    target: Tensor


def collect_drift_samples(view: GridView, prediction: Tensor) -> DriftSamples:
    """Sample the difference between `prediction` [m,m,3] and the model's input, away from the objects."""
    after = view.resize_to_grid(prediction)
    axis = torch.linspace(-1, 1, view.size, device=after.device)
    y, x = torch.meshgrid(axis, axis, indexing="ij")
    terms = torch.cat([torch.stack([torch.ones_like(x), x, y], 2), after - after.mean((0, 1))], 2)
    size = min(_FIT_SIZE, view.size)
    is_usable = resize_image(view.valid_mask * ~view.object_mask, size, size) > 0.99
    design = resize_image(terms, size, size)[is_usable]
    target = resize_image(after - view.image, size, size)[is_usable]
    return DriftSamples(terms, design.cpu().double(), target.cpu().double())


def subtract_drift(prediction: Tensor, samples: DriftSamples) -> Tensor:
    """Fit a color cast, contrast change and slope to `samples`, and subtract them from `prediction` [m,m,3]."""
    if len(samples.target) < _MIN_SAMPLE_COUNT:
        return prediction
    coefficients = fit_robust_regression(samples.design, samples.target, ridge=samples.design.new_tensor(_RIDGE))
    drift = samples.terms @ coefficients.float().to(prediction.device)
    return prediction - resize_image(drift, *prediction.shape[:2])


def subtract_hole_drift(view: GridView, prediction: Tensor) -> Tensor:
    """Subtract from `prediction` [m,m,3] an offset that it has only in the hole, visible as a step all around it."""
    image = view.resize_to_grid(prediction)
    is_hole = view.hole > 0.5
    if is_hole.all() or not is_hole.any():
        return prediction
    distance = compute_distance(is_hole) - compute_distance(~is_hole)
    drift = _measure_boundary_step(
        gaussian_blur(image, 0.7), distance, is_usable=(view.valid_mask > 0) & (view.inserted == 0)
    )
    if not drift.any():
        return prediction
    # The exact extent of the offset is unknown, so each cell near the boundary loses the share that it shows.
    is_boundary = distance.abs() <= _BOUNDARY_HALF_WIDTH
    expected = inpaint_push_pull(image - drift * is_hole[..., None], (~is_boundary).float())
    share = torch.where(is_boundary, ((image - expected) @ drift / drift.square().sum()).clamp(0, 1), is_hole.float())
    return prediction - resize_image(share, *prediction.shape[:2])[..., None] * drift


def _measure_boundary_step(image: Tensor, distance: Tensor, is_usable: Tensor) -> Tensor:
    """Return the typical step [3] in `image` [n,n,3] into the hole, whose signed `distance` [n,n] is negative inside.

    It is zero unless it stands out from the variation along the boundary.
    """
    is_inner = (distance < -_BOUNDARY_HALF_WIDTH) & (distance > -_BOUNDARY_HALF_WIDTH - 1.5) & is_usable
    normals = F.normalize(torch.stack(compute_gradient(gaussian_blur(distance, 1)), 2)[is_inner], dim=1)
    outer = (is_inner.nonzero() + (2 * _BOUNDARY_HALF_WIDTH + 1) * normals).round().long().clamp(0, len(image) - 1)
    is_pair = (is_usable & (distance > 1))[outer.unbind(1)]
    if is_pair.sum() < _MIN_SAMPLE_COUNT:
        return image.new_zeros(3)
    steps = (image[is_inner] - image[outer.unbind(1)])[is_pair].cpu().double()
    # The terms for the normal absorb a gradient that runs through the hole.
    design = F.pad(normals[is_pair], (1, 0), value=1).cpu().double()
    coefficients = fit_robust_regression(design, steps, ridge=design.new_tensor([1e-3, 1e-6, 1e-6]))
    error = (steps - design @ coefficients).norm(dim=1).quantile(0.75)
    step = coefficients[0].float()
    is_drift = smoothstep(step.norm() / (float(error) + 1e-6), 0.8, 1.3) * (step.abs().max() < _MAX_HOLE_DRIFT)
    return (step * is_drift).to(image.device)


def fit_robust_regression(design: Tensor, target: Tensor, ridge: Tensor) -> Tensor:
    """Return the coefficients [p,C] that map `design` [k,p] to `target` [k,C], with `ridge` [p] penalties.

    Tukey's biweight rejects outliers, such as the samples inside a shadow.
    """
    residual = target - target.median(0).values
    for _ in range(_FIT_ITERATIONS):
        error = residual.norm(dim=1)
        weight = (1 - (error / (4 * error.quantile(0.4) + 1e-4)) ** 2).clamp(min=0) ** 2
        weighted_design = design.T * weight / weight.sum()
        coefficients = torch.linalg.solve(weighted_design @ design + ridge.diag(), weighted_design @ target)
        residual = target - design @ coefficients
    return coefficients
