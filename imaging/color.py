"""Transfer functions, log gains and color maps."""

import torch
from torch import Tensor

SRGB_OFFSET = 0.055
"""The offset of the sRGB curve: a change of illumination multiplies `value + SRGB_OFFSET`, not the value."""
_SRGB_GAMMA = 2.4
_SRGB_SLOPE = 12.92
_SRGB_KNEE = 0.04045
_LINEAR_KNEE = 0.0031308
_POSITIVE_COLOR = (0.8, 0.1, 0.1)
_NEGATIVE_COLOR = (0.1, 0.25, 0.8)


def srgb_to_linear(image: Tensor) -> Tensor:
    """Decode sRGB values to linear light."""
    power_segment = _raise_to_power((image.clamp(min=_SRGB_KNEE) + SRGB_OFFSET) / (1 + SRGB_OFFSET), _SRGB_GAMMA)
    return torch.lerp(image / _SRGB_SLOPE, power_segment, (image - _SRGB_KNEE).clamp(min=0).sign())


def linear_to_srgb(light: Tensor) -> Tensor:
    """Encode linear light as sRGB values."""
    power_segment = (1 + SRGB_OFFSET) * _raise_to_power(light.clamp(min=_LINEAR_KNEE), 1 / _SRGB_GAMMA) - SRGB_OFFSET
    return torch.lerp(_SRGB_SLOPE * light, power_segment, (light - _LINEAR_KNEE).clamp(min=0).sign())


def _raise_to_power(values: Tensor, exponent: float) -> Tensor:
    """For positive `values`. On a CPU this is five times faster than `pow`."""
    return (values.log() * exponent).exp()


def to_log(image: Tensor) -> Tensor:
    """Map sRGB values to the scale on which a shadow is the same step, a *log gain*, on every surface."""
    return image.clamp(min=0).add_(SRGB_OFFSET).log_()


def apply_log_gain(image: Tensor, log_gain: Tensor) -> Tensor:
    """Return `image` with `log_gain` added on the scale of `to_log`. A gain of 0 keeps a value exactly."""
    return torch.addcmul(image, image + SRGB_OFFSET, log_gain.expm1())


def apply_diverging_colormap(values: Tensor) -> Tensor:
    """Map `values` [...,1] in [-1, 1] to colors [...,3] from blue through white to red."""
    color = torch.where(values > 0, values.new_tensor(_POSITIVE_COLOR), values.new_tensor(_NEGATIVE_COLOR))
    return 1 + (color - 1) * values.abs()
