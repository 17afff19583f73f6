"""Batched image operations and per-example random numbers, written so that `torch.compile` fuses them."""

import torch
import torch.nn.functional as F
from torch import Tensor

_UNIFORM_COLUMNS = 192


def blur_binomial(x: Tensor) -> Tensor:
    """3×3 binomial filter of [B, C, H, W]."""
    x = F.pad(x, (1, 1, 1, 1), mode="replicate")
    x = x[..., :-2] + 2 * x[..., 1:-1] + x[..., 2:]
    return (x[..., :-2, :] + 2 * x[..., 1:-1, :] + x[..., 2:, :]) / 16


def blur_coarsely(x: Tensor, factor: int) -> Tensor:
    """A blur whose standard deviation is about `factor` pixels."""
    return F.interpolate(blur_binomial(F.avg_pool2d(x, factor)), x.shape[2:], mode="bilinear")


def dilate_square(x: Tensor, radius: int) -> Tensor:
    return F.max_pool2d(x, 2 * radius + 1, 1, radius)


def get_screen_grid(size: int, device: torch.device) -> Tensor:
    """Pixel centers [1, 2, size, size] as x and y in [-1, 1]."""
    axis = (torch.arange(size, device=device) + 0.5) * (2 / size) - 1
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"))[None]


# A custom operator, because the compiler takes minutes over its own decomposition of `grid_sample`.
@torch.library.custom_op("crimedit::sample_image", mutates_args=())
def sample_image(image: Tensor, grid: Tensor, mode: str) -> Tensor:
    """Sample `image`, reflected at its borders, at `grid` [B, 2, H, W]."""
    return F.grid_sample(image, grid.permute(0, 2, 3, 1), mode, "reflection", align_corners=False).contiguous()


@sample_image.register_fake
def _infer_sample_shape(image: Tensor, grid: Tensor, mode: str) -> Tensor:
    return image.new_empty(*image.shape[:2], *grid.shape[2:])


class BatchRandom:
    """Random numbers [B, channels, 1, 1] from torch's global generator. One draw serves all, as one kernel."""

    def __init__(self, like: Tensor) -> None:
        self.table = torch.rand(len(like), _UNIFORM_COLUMNS, 1, 1, device=like.device)
        self.size = like.shape[-1]
        self.column = 0

    def sample_uniform(self, low: float = 0, high: float = 1, channels: int = 1) -> Tensor:
        self.column += channels
        return low + (high - low) * self.table[:, self.column - channels : self.column]

    def sample_bernoulli(self, probability: float | Tensor) -> Tensor:
        return (self.sample_uniform() < probability).float()

    def sample_color(self, low: float, high: float, tint: float) -> Tensor:
        """A gray level in [low, high], with a tint that is usually far below `tint`."""
        return self.sample_uniform(low, high) + self.sample_uniform(-tint, tint, 3) * self.sample_uniform() ** 2

    def sample_field(self, rows: int, columns: int | None = None, channels: int = 1) -> Tensor:
        """Smooth noise [B, channels, size, size] of unit variance, with about `rows` × `columns` independent values."""
        columns = columns or rows
        noise = torch.randn(len(self.table), channels, rows, columns, device=self.table.device)
        return self._get_basis(rows) @ (noise @ self._get_basis(columns).T)

    def _get_basis(self, cell_count: int) -> Tensor:
        positions = torch.linspace(0, cell_count - 1, self.size, device=self.table.device)[:, None]
        return F.normalize((-1.3 * (positions - torch.arange(cell_count, device=self.table.device)) ** 2).exp())
