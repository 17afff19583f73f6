"""LaMa through spandrel, from each container that people have, without running a file's code."""

import os
import pickle
import sys
import zipfile
from types import SimpleNamespace

import pytest
import torch
from crimedit.backends.lama import LamaInpainter, load_lama_network
from crimedit.models.pretrained.torch_archive import read_torch_archive
from crimedit.pipelines.types import CropRequest, EditOptions
from crimedit.samplers.backend import ignore_step
from safetensors.torch import save_file
from tiny_lama import make_lama_tensors, write_lama_file
from tiny_models import make_scene


class MakesDirectoryWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_prediction_equals_spandrel_and_changes_only_the_mask(tmp_path):
    from spandrel import ModelLoader

    path = write_lama_file(tmp_path / "big-lama.pth")
    inpainter = LamaInpainter.from_file(str(path), device="cpu")
    image, mask, _ = make_scene(36, 36)
    request = CropRequest(task="remove", image=image, remove_mask=mask * 0.3)
    actual = inpainter.predict(request, EditOptions(), ignore_step).image
    with torch.no_grad():
        network = ModelLoader().load_from_state_dict(dict(make_lama_tensors())).eval()
        expected = network(image.movedim(-1, 0)[None], mask[None, None])
    torch.testing.assert_close(actual, expected[0].movedim(0, -1))
    assert torch.equal((actual != image).any(2), mask > 0)
    with pytest.raises(ValueError, match="LaMa can only fill"):
        inpainter.predict(CropRequest(task="replace", image=image, remove_mask=mask), EditOptions(), ignore_step)


def test_training_checkpoint_loads_and_its_pickled_call_does_not_run(tmp_path):
    generator = {key.replace("model.", "model.generator.", 1): value for key, value in make_lama_tensors().items()}
    content = {
        "state_dict": generator | {"discriminator.weight": torch.ones(1)},
        "hyper_parameters": MakesDirectoryWhenUnpickled(tmp_path / "created"),
    }
    torch.save(content, tmp_path / "best.ckpt")
    key = "model.model.1.ffc.convl2l.weight"
    assert torch.equal(load_lama_network(tmp_path / "best.ckpt").model.state_dict()[key], make_lama_tensors()[key])
    assert not (tmp_path / "created").exists()


def test_torchscript_modules_are_read_without_their_classes(tmp_path, monkeypatch):
    """TorchScript pickles each module as an object of a class in `__torch__`, whose source is in the archive."""
    script_module_type = type("Module", (), {"__module__": "__torch__"})

    def create_module(**attributes):
        module = script_module_type()
        vars(module).update(attributes, training=False, _is_full_backward_hook=None)
        return module

    weight = torch.arange(12.0).view(3, 4).T[1:]
    root = create_module(model=create_module(**{"0": create_module(weight=weight, count=torch.tensor(7))}))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__torch__", SimpleNamespace(Module=script_module_type))
        torch.save(root, tmp_path / "traced.pt")
    with zipfile.ZipFile(tmp_path / "traced.pt", "a") as archive:
        archive.writestr("traced/constants.pkl", pickle.dumps(()))
        archive.writestr("traced/code/__torch__.py", "raise SystemExit")
    expected = {"model.0.weight": weight, "model.0.count": torch.tensor(7)}
    torch.testing.assert_close(read_torch_archive(tmp_path / "traced.pt").tensors, expected)


def test_other_files_are_refused_by_name(tmp_path):
    save_file({"weight": torch.ones(1)}, tmp_path / "mat")
    save_file({"generator.model.1.bn_l.running_mean": torch.ones(1)}, tmp_path / "partial")
    (tmp_path / "truncated").write_bytes(write_lama_file(tmp_path / "whole").read_bytes()[:-999])
    (tmp_path / "pickle").write_bytes(pickle.dumps(MakesDirectoryWhenUnpickled(tmp_path / "created"), protocol=2))
    with zipfile.ZipFile(tmp_path / "archive", "w") as archive:
        archive.writestr("big-lama/config.yaml", "")
    expected_messages = {
        "missing": "no LaMa file",
        "mat": "not a LaMa model",
        "partial": "layers of big-lama",
        "truncated": "truncated",
        "pickle": "could run code",
        "archive": "Unpack it",
    }
    for name, message in expected_messages.items():
        with pytest.raises(ValueError, match=message) as error:
            load_lama_network(tmp_path / name)
        assert str(tmp_path / name) in str(error.value)
    assert not (tmp_path / "created").exists()
