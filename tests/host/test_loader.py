"""Listing and loading model files in ComfyUI."""

import json

import comfy.model_management
import comfy.utils
import folder_paths
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_api.torch_helpers import set_torch_compile_wrapper
from crimedit.backends.comfyui.backend import ComfyUIBackend
from crimedit.backends.comfyui.batches import prepare_batch_conditioning
from crimedit.backends.comfyui.lama_loader import list_lama_names, load_lama
from crimedit.backends.comfyui.loader import get_model_attachment, load_model, load_model_file
from crimedit.backends.comfyui.model_paths import list_weights_names, resolve_weights_path
from crimedit.models.serialization import BUNDLED_WEIGHTS, Weights, config_to_dict, save_weights
from crimedit.pipelines.types import CropRequest, EditOptions
from crimedit.samplers.backend import ignore_step
from crop_predictions import predict_crop
from safetensors.torch import save_file
from tiny_lama import write_lama_file
from tiny_models import PIXEL, SD15_GENIE, SDXL, make_random_weights, make_scene


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    for name in ("crimedit", "inpaint"):
        monkeypatch.setitem(folder_paths.folder_names_and_paths, name, ([str(tmp_path)], set()))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    return tmp_path


def test_invalid_files_are_listed_and_refused_by_name(model_directory):
    metadata = config_to_dict(SDXL)
    invalid_metadata = {
        "null-unet": metadata | {"unet": None},
        "null-recipe": metadata | {"recipe": None},
        "no-widths": metadata | {"unet": metadata["unet"] | {"widths": []}},
        "text-size": metadata | {"recipe": metadata["recipe"] | {"size": "64"}},
    }
    for name, content in (invalid_metadata | {"genie": config_to_dict(SD15_GENIE)}).items():
        path = model_directory / f"{name}.safetensors"
        save_file({"unet.weight": torch.zeros(1)}, path, {"crimedit": json.dumps(content)})
    (model_directory / "broken-link.safetensors").symlink_to("missing")
    expected = {"bundled", "broken-link.safetensors", *(f"{name}.safetensors" for name in invalid_metadata)}
    assert set(list_weights_names("CrimEdit")) == expected
    for name in invalid_metadata:
        with pytest.raises(ValueError, match=f"{name}.safetensors has invalid metadata"):
            load_model_file(resolve_weights_path(f"{name}.safetensors", "CrimEdit"))


@pytest.mark.parametrize("config", [PIXEL, SD15_GENIE], ids=["pixel", "genie"])
def test_host_can_reload_an_independent_copy(tmp_path, config):
    """TorchCompileModel, hooks and multi-GPU clones do this under dynamic VRAM."""
    save_weights(make_random_weights(config), tmp_path / "weights.safetensors", quantize=True)
    model, vae = load_model_file(tmp_path / "weights.safetensors")
    attachment = get_model_attachment(model)
    for patcher in filter(None, (model, attachment.detector, attachment.encoder, attachment.reference)):
        copy = patcher.clone(force_deepcopy=True)
        assert copy.model is not patcher.model
        torch.testing.assert_close(copy.model.state_dict(), patcher.model.state_dict())
    image, mask, _ = make_scene()
    expected, actual = (
        predict_crop(ComfyUIBackend(each, vae), image, mask, reference=image).image
        for each in (model, model.clone(force_deepcopy=True))
    )
    assert torch.equal(actual, expected)


def test_float16_file_runs_with_lazily_loaded_layers(monkeypatch):
    tensors = {key: tensor.half() for key, tensor in make_random_weights(PIXEL).tensors.items()}
    image, mask, _ = make_scene()
    expected = predict_crop(ComfyUIBackend(*load_model(Weights(PIXEL, tensors))), image, mask).image
    with monkeypatch.context() as patch:
        patch.setattr("comfy.memory_management.aimdo_enabled", True)
        backend = ComfyUIBackend(*load_model(Weights(PIXEL, tensors)))
    torch.testing.assert_close(predict_crop(backend, image, mask).image, expected)


def test_disable_mmap_leaves_no_tensor_backed_by_the_file(tmp_path, monkeypatch):
    path = tmp_path / "weights.safetensors"
    save_weights(make_random_weights(PIXEL), path)
    monkeypatch.setattr(comfy.utils, "DISABLE_MMAP", True)
    loaded = []
    monkeypatch.setattr("crimedit.backends.comfyui.loader.load_model", loaded.append)
    load_model_file(path)
    expected = {key: tensor.clone() for key, tensor in loaded[0].tensors.items()}
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    torch.testing.assert_close(loaded[0].tensors, expected)


def test_conditioning_is_on_the_intermediate_device(monkeypatch):
    backend = ComfyUIBackend(*load_model(make_random_weights(PIXEL)))
    monkeypatch.setattr(comfy.model_management, "intermediate_device", lambda: torch.device("meta"))
    image, mask, _ = make_scene()
    concat_latent, latent = prepare_batch_conditioning(backend, image[None], mask[None])
    assert concat_latent.is_meta
    assert latent["samples"].is_meta


def test_pixel_unet_runs_under_the_hosts_wrappers():
    model, vae = load_model(make_random_weights(PIXEL))
    image, mask, _ = make_scene()
    expected = predict_crop(ComfyUIBackend(model, vae), image, mask, steps=1).image
    calls = []

    def record_call(executor, x, *args, **kwargs):
        calls.append(x.shape[1])
        return executor(x, *args, **kwargs)

    wrapped = model.clone()
    wrapped.add_wrapper(WrappersMP.DIFFUSION_MODEL, record_call)
    assert torch.equal(predict_crop(ComfyUIBackend(wrapped, vae), image, mask, steps=1).image, expected)
    assert calls == [9]
    compiled = model.clone(disable_dynamic=True)
    set_torch_compile_wrapper(compiled, backend="eager")
    torch.testing.assert_close(predict_crop(ComfyUIBackend(compiled, vae), image, mask, steps=1).image, expected)


def test_bundled_name_resolves_to_the_file_of_its_kind():
    assert resolve_weights_path("bundled", "GENIE") == BUNDLED_WEIGHTS["GENIE"]


def test_lama_loads_from_the_inpaint_directory(model_directory):
    write_lama_file(model_directory / "big-lama.pt")
    (model_directory / "MAT.pth").touch()
    (model_directory / "notes.txt").touch()
    assert list_lama_names() == ["big-lama.pt", "MAT.pth"]
    image, mask, _ = make_scene(32, 32)
    request = CropRequest(task="remove", image=image, remove_mask=mask)
    prediction = load_lama("big-lama.pt").predict(request, EditOptions(), ignore_step)
    assert torch.equal((prediction.image != image).any(2), mask > 0)
    with pytest.raises(ValueError, match="was not found"):
        load_lama(f"../{model_directory.name}/big-lama.pt")
