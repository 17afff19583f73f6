"""Adam, and Muon (Jordan et al., 2024) for the presets that train from scratch.

`torch.optim.Muon` rejects convolution kernels, orthogonalizes one matrix at a time, and always computes in bfloat16,
which most CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer

NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
UPDATE_RMS = 0.2  # about that of Adam's updates, so that both optimizers share a learning rate
MIN_MUON_ROWS = 5  # narrower matrices are output heads
# Muon is for hidden layers. Input, output and conditioning layers, recognized by these substrings, use Adam.
ADAM_NAME_PATTERNS = ("input", "embedding", "context_", "modulation", "head", "conv_out")
ADAM_LR_MULTIPLIER = 0.5  # of the parameters that Adam trains beside Muon
SAM_LR_MULTIPLIER = 0.02  # at the common rate, SAM's affine transform moves the reference out of the frame


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    algorithm: Literal["adam", "muon"] = "adam"
    max_grad_norm: float = 1.0
    ema_decay: float = 0.0  # 0 disables the exponential moving average of the weights
    muon_momentum: float = 0.9
    muon_weight_decay: float = 0.02


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Bring all singular values of each matrix in [N, rows, columns] near 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


class Muon(Optimizer):
    """Muon with Nesterov momentum and decoupled weight decay, for contiguous or channels-last float32 parameters.

    All updates are computed in one flat buffer, where matrices of equal shape are adjacent, so the number of kernel
    launches depends on the number of distinct shapes only. A kernel is flattened in memory order: orthogonalization
    commutes with a permutation of the columns.

    As in PyTorch's fused optimizers, a `found_inf` attribute of 1 skips the update without a host synchronization.
    """

    found_inf: Tensor

    def __init__(self, parameters: Iterable[Tensor], *, lr: float, momentum: float, weight_decay: float) -> None:
        by_shape: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        for parameter in parameters:
            by_shape[len(parameter), parameter[0].numel()].append(parameter)
        ordered = [parameter for group in by_shape.values() for parameter in group]
        super().__init__(ordered, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

        self.found_inf = ordered[0].new_zeros(())
        self._buffer = ordered[0].new_zeros(sum(parameter.numel() for parameter in ordered))
        segments = self._buffer.split([parameter.numel() for parameter in ordered])
        self._updates = [
            segment.as_strided(parameter.shape, parameter.stride())
            for segment, parameter in zip(segments, ordered, strict=True)
        ]
        segments = self._buffer.split([len(group) * group[0].numel() for group in by_shape.values()])
        self._stacks = [segment.view(-1, *shape) for segment, shape in zip(segments, by_shape, strict=True)]

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        parameters = group["params"]
        if not self.state:
            self.state.update({parameter: {"momentum": torch.zeros_like(parameter)} for parameter in parameters})
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        gradients = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters
        ]

        torch._foreach_copy_(self._updates, gradients)
        self._buffer.masked_fill_(self.found_inf > 0, 0)
        torch._foreach_lerp_(momenta, self._updates, 1 - group["momentum"])
        torch._foreach_lerp_(self._updates, momenta, group["momentum"])
        for stack in self._stacks:
            stack.copy_(orthogonalize_matrices(stack))
        torch._foreach_mul_(self._stacks, [UPDATE_RMS * max(stack.shape[1:]) ** 0.5 for stack in self._stacks])
        torch._foreach_add_(self._updates, parameters, alpha=group["weight_decay"])
        self._buffer.masked_fill_(self.found_inf > 0, 0)
        torch._foreach_sub_(parameters, self._updates, alpha=group["lr"])


def build_optimizers(parameters: Mapping[str, Tensor], config: OptimizerConfig) -> list[Optimizer]:
    """Optimizers that together cover the named `parameters`. `step_optimizers` sets their learning rates."""
    if config.algorithm == "adam":
        return [Adam(parameters.values(), fused=True)]

    muon_parameters = []
    adam_parameters: dict[float, list[Tensor]] = defaultdict(list)
    for name, parameter in parameters.items():
        is_matrix = parameter.ndim > 1 and len(parameter) >= MIN_MUON_ROWS
        if ".sam." in name:
            adam_parameters[SAM_LR_MULTIPLIER].append(parameter)
        elif is_matrix and not any(pattern in name for pattern in ADAM_NAME_PATTERNS):
            muon_parameters.append(parameter)
        else:
            adam_parameters[ADAM_LR_MULTIPLIER].append(parameter)

    optimizers: list[Optimizer] = []
    if muon_parameters:
        muon = Muon(muon_parameters, lr=0.0, momentum=config.muon_momentum, weight_decay=config.muon_weight_decay)
        optimizers.append(muon)
    if adam_parameters:
        groups = [{"params": group, "lr_multiplier": multiplier} for multiplier, group in adam_parameters.items()]
        optimizers.append(Adam(groups, betas=(0.9, 0.99), eps=1e-10, fused=True))
    return optimizers


def step_optimizers(optimizers: Iterable[Optimizer], learning_rate: float, should_skip: Tensor) -> None:
    """Update the parameters, unless the boolean scalar `should_skip` is set, and clear their gradients."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_multiplier", 1)
        optimizer.found_inf = should_skip.float()  # type: ignore[attr-defined]
        optimizer.step()
        optimizer.zero_grad()
