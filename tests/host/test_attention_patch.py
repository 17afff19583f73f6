"""The component GENIE nodes with the stock KSampler."""

import comfy.model_management
import comfy.sample
import pytest
import torch
from crimedit.backends.comfyui.loader import get_model_attachment, load_model
from crimedit.nodes.genie import GenieApplyPAF, GenieConditioning, GenieReferenceEncoder, GenieScaleMap
from crimedit.samplers.schedules import generate_noise
from tiny_models import SD15_GENIE, make_random_weights, make_scene

IMAGE, MASK, _ = (part[None] for part in make_scene(64, 96))
REFERENCES = torch.stack([make_scene(50, 30, seed)[0] for seed in (1, 2)])


class GenieGraph:
    def __init__(self, references=REFERENCES[:1], target=IMAGE):
        self.model, vae = load_model(make_random_weights(SD15_GENIE))
        self.encoded, self.aligned = GenieReferenceEncoder.execute(self.model, vae, references, target=target).args
        *self.conds, latent = GenieConditioning.execute(self.model, vae, self.encoded, IMAGE, MASK).args
        self.start = latent["samples"]
        self.reference_rows = []
        unet = get_model_attachment(self.model).reference.model["unet"]
        unet.time_embed.register_forward_hook(lambda _, inputs, output: self.reference_rows.append(len(output)))

    def apply_patch(self, model=None, **options):
        return GenieApplyPAF.execute(model or self.model, self.encoded, **options).args[0]

    def sample_latents(self, model, cfg=3.0, batch_size=1):
        start = self.start.repeat(batch_size, 1, 1, 1)
        noise = generate_noise(start[:1].shape, 0).expand_as(start)
        return comfy.sample.sample(model, noise, 4, cfg, "euler", "simple", *self.conds, start, seed=0)


def is_close(first, second):
    return torch.allclose(first, second, atol=1e-3 * float(second.std()))


def test_the_patch_changes_the_result_and_not_the_source_model():
    graph = GenieGraph()
    plain = graph.sample_latents(graph.model)
    assert not is_close(graph.sample_latents(graph.apply_patch()), plain)
    assert torch.equal(graph.sample_latents(graph.model), plain)
    assert torch.equal(graph.sample_latents(graph.apply_patch(strength=0)), plain)


@pytest.mark.parametrize(
    ("options", "call_count"), [({}, 4), ({"start": 0.5}, 2), ({"end": 0.25}, 1), ({"strength": 0}, 0)]
)
@pytest.mark.parametrize("cfg", [1.0, 3.0])
def test_the_reference_unet_runs_one_row_once_a_step(options, call_count, cfg):
    graph = GenieGraph()
    graph.sample_latents(graph.apply_patch(**options), cfg, batch_size=2)
    assert graph.reference_rows == [1] * call_count


def test_the_unconditional_branch_ignores_the_reference():
    graph = GenieGraph()
    assert is_close(graph.sample_latents(graph.apply_patch(), cfg=0.0), graph.sample_latents(graph.model, cfg=0.0))


def test_a_batch_of_references_equals_each_alone():
    together = GenieGraph(REFERENCES)
    for result, reference in zip(together.sample_latents(together.apply_patch()), REFERENCES, strict=True):
        alone = GenieGraph(reference[None])
        assert is_close(result, alone.sample_latents(alone.apply_patch())[0])


@pytest.mark.parametrize("ours_first", [True, False])
def test_another_attention_patch_applies_too(ours_first):
    def add_foreign_patch(model):
        model = model.clone()
        model.set_model_attn1_patch(lambda q, k, v, options: (q, k, v * 0.5))
        return model

    graph = GenieGraph()
    both = graph.sample_latents(
        add_foreign_patch(graph.apply_patch()) if ours_first else graph.apply_patch(add_foreign_patch(graph.model))
    )
    assert not is_close(both, graph.sample_latents(graph.apply_patch()))
    assert not is_close(both, graph.sample_latents(add_foreign_patch(graph.model)))


def test_the_memory_manager_holds_the_reference_unet():
    graph = GenieGraph()
    model = graph.apply_patch()
    graph.sample_latents(model)
    assert get_model_attachment(model).reference.model in [
        loaded.model for loaded in comfy.model_management.loaded_models()
    ]


def test_images_of_the_alignment_and_the_scale_map():
    graph = GenieGraph()
    samples = {"samples": graph.sample_latents(graph.apply_patch())}
    (scale_map,) = GenieScaleMap.execute(graph.apply_patch(), graph.conds[0], samples).args
    assert scale_map.shape == graph.aligned.shape == IMAGE.shape
    assert scale_map.std() > 0.05
    with pytest.raises(ValueError, match="ARSM did not run"):
        GenieScaleMap.execute(graph.apply_patch(arsm=False), graph.conds[0], samples)


def test_a_reference_on_another_grid_is_explained():
    graph = GenieGraph(target=IMAGE[:, :, :64])
    with pytest.raises(ValueError, match="reference encoder's target"):
        graph.sample_latents(graph.apply_patch())
