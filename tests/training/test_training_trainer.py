"""The schedule, Muon, the EMA, and single optimizer steps."""

import copy
import itertools

import pytest
import torch
from crimedit.training.distributed import DistributedContext
from crimedit.training.ema import ExponentialMovingAverage
from crimedit.training.losses import compute_sqrt_loss
from crimedit.training.optimizers import Muon, OptimizerConfig, orthogonalize_matrices
from crimedit.training.schedule import Schedule
from crimedit.training.trainer import Trainer
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

SCHEDULE = Schedule(steps=10, batch_size=1, micro_batch_size=1, learning_rate=0.1)
MUON_CONFIG = OptimizerConfig(algorithm="muon", ema_decay=0.9)


class ToyLoss(nn.Module):
    def __init__(self, networks):
        super().__init__()
        self.networks = networks
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, batch):
        self.call_count += 1
        return self.networks(batch["input"]).float().sum()


def make_conv_trainer(memory_format=torch.contiguous_format):
    """Muon trains the first kernel, and Adam the second kernel and the biases."""
    torch.manual_seed(0)
    networks = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 3)).to(memory_format=memory_format)
    return Trainer(ToyLoss(networks), SCHEDULE, MUON_CONFIG, DistributedContext("fp32"))


def repeat_batch(scale=1.0):
    return itertools.repeat({"input": scale * torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(1))})


def test_learning_rate_warms_up_and_decays_by_steps_or_time():
    schedule = Schedule(
        steps=100, minutes=1, batch_size=1, micro_batch_size=1, learning_rate=2, warmup_steps=3, cooldown_fraction=0.5
    )
    assert [schedule.get_learning_rate(step) for step in (0, 3, 50, 75)] == [0.5, 2, 2, 1]
    assert [schedule.get_learning_rate(10, seconds) for seconds in (30, 45, 60, 90)] == [2, 1, 0, 0]


def test_micro_batches_partition_each_step_among_processes():
    schedule = Schedule(steps=2, batch_size=6, micro_batch_size=2, learning_rate=1)
    assert list(schedule.iterate_micro_batches(1, 0, 2)) == [range(6, 8), range(8, 9)]
    assert list(schedule.iterate_micro_batches(1, 1, 2)) == [range(9, 11), range(11, 12)]
    with pytest.raises(ValueError, match="--batch 8"):
        schedule.get_micro_batch_sizes(4)


@pytest.mark.parametrize("shape", [(2, 8, 24), (2, 24, 8)])
def test_orthogonalization_brings_singular_values_near_one(shape):
    singular_values = torch.linalg.svdvals(orthogonalize_matrices(100 * torch.randn(shape)))
    assert singular_values.min() > 0.6 and singular_values.max() < 1.25


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_batched_muon_matches_the_update_of_each_matrix_alone(memory_format):
    torch.manual_seed(0)
    shapes = [(8, 4, 3, 3), (16, 6, 1, 1), (8, 9, 2, 2), (8, 4, 3, 3)]
    parameters = [nn.Parameter(torch.randn(shape).to(memory_format=memory_format)) for shape in shapes]
    expected = [parameter.detach().clone() for parameter in parameters]
    momenta = [torch.zeros(shape) for shape in shapes]
    muon = Muon(parameters, lr=0.1, momentum=0.9, weight_decay=0.05)
    for _ in range(3):
        for parameter, value, momentum in zip(parameters, expected, momenta, strict=True):
            parameter.grad = torch.randn_like(parameter)
            momentum.copy_(0.9 * momentum + 0.1 * parameter.grad)
            nesterov = (0.1 * parameter.grad + 0.9 * momentum).flatten(1)
            update = 0.2 * max(nesterov.shape) ** 0.5 * orthogonalize_matrices(nesterov[None])[0]
            value -= 0.1 * (update.reshape(value.shape) + 0.05 * value)
        muon.step()
    torch.testing.assert_close([parameter.detach() for parameter in parameters], expected, atol=1e-4, rtol=0)


def test_ema_warms_up_and_swaps_losslessly():
    parameter = torch.zeros(1)
    ema = ExponentialMovingAverage([parameter], decay=0.9)
    parameter.fill_(1)
    ema.update_averages(step=10)  # the decay is 10 / 20
    ema.update_averages(step=1000)
    with ema.swap_into_parameters():
        assert parameter.item() == pytest.approx(0.55)
    assert parameter.item() == 1


@pytest.mark.parametrize("scale", [torch.nan, torch.inf])
def test_non_finite_step_changes_no_weight_and_training_continues(scale):
    trainer = make_conv_trainer()
    trainer.run_step(repeat_batch(), learning_rate=0.1)
    expected = copy.deepcopy(trainer.state_dict()["weights"])
    trainer.run_step(repeat_batch(scale), learning_rate=0.1)
    torch.testing.assert_close(trainer.state_dict()["weights"], expected, rtol=0, atol=0)
    assert trainer.consecutive_skip_count == 1

    trainer.run_step(repeat_batch(), learning_rate=0.1)
    assert trainer.consecutive_skip_count == 0
    for name, tensor in trainer.state_dict()["weights"].items():
        assert tensor.isfinite().all() and not torch.equal(tensor, expected[name])


def test_step_reads_no_value_from_the_device():
    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.add(operator)
            return operator(*args, **(kwargs or {}))

    trainer = make_conv_trainer()
    operators = set()
    with OperatorRecorder():
        trainer.run_step(repeat_batch(), learning_rate=0.1)
    assert torch.ops.aten.baddbmm.default in operators
    assert torch.ops.aten._local_scalar_dense.default not in operators


def test_state_is_restored_across_memory_formats():
    """A checkpoint from a GPU has channels-last moments, and one from a CPU contiguous ones."""
    source = make_conv_trainer()
    source.run_step(repeat_batch(), learning_rate=0.1)
    restored = make_conv_trainer(torch.channels_last)
    restored.load_state_dict(copy.deepcopy(source.state_dict()))
    for trainer in (source, restored):
        trainer.run_step(repeat_batch(), learning_rate=0.1)
    torch.testing.assert_close(restored.state_dict(), source.state_dict(), atol=1e-4, rtol=1e-3)
    assert restored.loss.call_count == 2


def test_float16_skips_an_overflowing_step_and_restores_its_loss_scale():
    first, second = (
        Trainer(ToyLoss(nn.Linear(1, 1, bias=False)), SCHEDULE, OptimizerConfig(), DistributedContext("fp16"))
        for _ in range(2)
    )
    batches = itertools.repeat({"input": torch.ones(1, 1)})
    initial_weight = first.loss.networks.weight.item()
    first.run_step(batches, learning_rate=0.1)  # the first scale, 65536, exceeds the range of float16
    assert first.loss.networks.weight.item() == initial_weight
    second.load_state_dict(first.state_dict())
    assert second.run_step(batches, learning_rate=0.1).gradient_norm == 1
    assert second.loss.networks.weight.item() == pytest.approx(initial_weight - 0.1, abs=1e-5)


def test_sqrt_loss_roots_removals_by_region_and_weights_insertions():
    squared_error = torch.tensor([0.318, 0.018]).view(1, 1, 1, 2)  # each region's mean plus 0.001 is 0.16 and 0.01
    mask = torch.tensor([1.0, 0.0]).view(1, 1, 1, 2)
    assert compute_sqrt_loss(squared_error, mask, torch.tensor([False])) == pytest.approx(0.6 * 0.4 + 0.1)
    assert compute_sqrt_loss(squared_error, mask, torch.tensor([True])) == pytest.approx(8 * 0.168)
