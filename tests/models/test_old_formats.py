"""Files in earlier weight formats give the outputs that they gave before."""

import pytest
import torch
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.models.serialization import load_weights, read_model_config, save_weights
from old_weight_files import OLD_FILE_ARCHITECTURES, assert_stored_output, extract_old_file


@pytest.mark.parametrize(("name", "architecture"), OLD_FILE_ARCHITECTURES.items())
def test_old_file_gives_stored_output(tmp_path, name, architecture):
    backend = DiffusersBackend.from_file(extract_old_file(name, tmp_path), device=torch.device("cpu"))
    assert backend.config.architecture == architecture
    assert_stored_output(name, backend)


@pytest.mark.parametrize("name", OLD_FILE_ARCHITECTURES)
def test_old_file_is_saved_in_current_format_without_loss(tmp_path, name):
    old = load_weights(extract_old_file(name, tmp_path))
    save_weights(old, tmp_path / "upgraded")
    upgraded = load_weights(tmp_path / "upgraded")
    assert upgraded.config == old.config
    torch.testing.assert_close(upgraded.tensors, old.tensors, atol=0, rtol=0)


def test_old_recipe_fields_keep_their_meaning(tmp_path):
    crimedit = read_model_config(extract_old_file("format-1", tmp_path)).inference
    assert (crimedit.rule, crimedit.new_effects, crimedit.guidance_region) == ("larger change", "painted", "effects")
    assert not crimedit.guide_inserted_object
    genie = read_model_config(extract_old_file("format-1-genie", tmp_path)).inference
    assert (genie.mask_fill_value, genie.mask_downsample_mode) == (0.5, "corner")
    assert genie.guide_inserted_object
