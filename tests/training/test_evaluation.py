"""`crimedit eval`, its metrics and the movement baselines. No test downloads a network."""

import importlib
import json
import math
import sys
from pathlib import Path

import dataset_fixtures as fixtures
import pytest
import tiny_models
import torch
import torchvision
import transformers
from crimedit.backends.diffusers.backend import DiffusersBackend
from crimedit.cli.main import main
from crimedit.pipelines.types import CropRequest, EditOptions
from crimedit.training.evaluation.metrics import compute_frechet_distance, get_metrics, load_metrics
from crimedit.training.evaluation.regions import RegionPSNR
from training_helpers import SDXL, save_initial_weights

CPU = torch.device("cpu")
BENCHMARK_DIRECTORY = Path(__file__).parents[2] / "benchmarks"
OBJECT_AREA = fixtures.OBJECT_SIZE**2
SHADOW_AREA = fixtures.OBJECT_SIZE * fixtures.SHADOW_HEIGHT
OBJECT_ERROR = sum((value - fixtures.FLOOR_VALUE) ** 2 for value in fixtures.OBJECT_COLOR) / 3
SHADOW_ERROR = (fixtures.FLOOR_VALUE - fixtures.SHADOW_VALUE) ** 2
GRAY_FILL_ERROR = sum((value - 127.5) ** 2 for value in fixtures.OBJECT_COLOR) / 3


def to_psnr(squared_error):
    return 10 * math.log10(255**2 / squared_error)


@pytest.fixture
def evaluate_job(tmp_path, pixel_weights_path):
    """Runs `crimedit eval`, with tiny random weights unless the job is replace, and returns results.json."""

    def run_eval(job, options="", *arguments):
        weights = [] if job == "replace" else ["--weights", str(pixel_weights_path)]
        argv = f"eval {job} --metrics psnr ssim --seeds 1 --steps 1 --overwrite {options}".split()
        output_directory = tmp_path / "scores"
        assert main([*argv, *weights, "-o", str(output_directory), *map(str, arguments)]) == 0
        assert (output_directory / "sheet.jpg").exists()
        assert "| PSNR ↑ |" in (output_directory / "results.md").read_text("utf-8")
        return json.loads((output_directory / "results.json").read_text())

    return run_eval


@pytest.mark.parametrize(
    ("job", "regions"),
    [
        ("remove", {"removed object", "its effects"}),
        ("insert", {"inserted effects"}),
        ("move", {"move: old place", "move: old effects", "move: new effects", "move: all effects"}),
        ("replace", {"repainted object"}),
    ],
)
def test_each_job_is_scored_on_generated_scenes(job, regions, evaluate_job):
    results = evaluate_job(job, "--limit 2 --seeds 2")
    assert set(results["metrics"]) == {"PSNR", "SSIM", *(f"PSNR, {region}" for region in regions)}
    psnr = results["metrics"]["PSNR"]
    assert len(psnr["seeds"]) == 2
    assert psnr["mean"] == pytest.approx(sum(case["PSNR"] for case in results["cases"]) / 2)


@pytest.mark.parametrize(
    ("job", "write_dataset", "case_count", "region", "input_error"),
    [
        ("remove", fixtures.write_removalbench, 2, "removed object", OBJECT_ERROR),
        ("insert", fixtures.write_rord, 2, "inserted effects", SHADOW_ERROR),
        ("move", fixtures.write_res, 3, "move: old place", OBJECT_ERROR),
        ("replace", fixtures.write_anyinsertion, 1, "repainted object", GRAY_FILL_ERROR),
    ],
)
def test_each_dataset_gives_the_known_input_psnr(
    job, write_dataset, case_count, region, input_error, evaluate_job, tmp_path
):
    results = evaluate_job(job, "--size 0", "--data", write_dataset(tmp_path / "set"))
    assert len(results["cases"]) == case_count
    assert results["metrics"][f"PSNR, {region}"]["input"] == pytest.approx(to_psnr(input_error), abs=0.1)


def test_size_option_downscales_dataset_images(evaluate_job, tmp_path):
    results = evaluate_job("remove", "--size 36 --limit 1", "--data", fixtures.write_removalbench(tmp_path / "set"))
    assert [case["size"] for case in results["cases"]] == [[64, 36]]


def test_whole_image_psnr_is_exact_and_an_invalid_case_is_listed(evaluate_job, tmp_path):
    data = fixtures.write_custom_pairs(tmp_path / "set")
    (data / "photo" / "b.png").write_bytes(b"")
    results = evaluate_job("remove", "--split all", "--data", data)
    mean_error = (OBJECT_AREA * OBJECT_ERROR + SHADOW_AREA * SHADOW_ERROR) / (fixtures.HEIGHT * fixtures.WIDTH)
    assert results["metrics"]["PSNR"]["input"] == pytest.approx(to_psnr(mean_error), abs=1e-3)
    assert results["metrics"]["PSNR, its effects"]["input"] == pytest.approx(to_psnr(SHADOW_ERROR), abs=1e-3)
    assert len(results["cases"]) == 2 and "b.png" in results["skipped"][0]


def test_rule_option_reaches_the_sampler(evaluate_job, monkeypatch):
    sample_tasks = DiffusersBackend.sample_tasks
    move_rules = set()

    def record_rule(backend, inputs, guidance):
        if guidance.remove_mask is not None and guidance.insert_mask is not None:
            move_rules.add(guidance.rule)
        return sample_tasks(backend, inputs, guidance)

    monkeypatch.setattr(DiffusersBackend, "sample_tasks", record_rule)
    results = evaluate_job("move", "--limit 1", "--rule", "time switch")
    assert move_rules == {results["rule"]} == {"time switch"}


def test_every_movement_method_gets_the_same_step_budget(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARK_DIRECTORY)
    experiments = importlib.import_module("experiments")
    sample_tasks = DiffusersBackend.sample_tasks
    step_counts = []

    def record_steps(backend, inputs, guidance):
        step_counts.append(len(inputs.sigmas) - 1)
        return sample_tasks(backend, inputs, guidance)

    monkeypatch.setattr(DiffusersBackend, "sample_tasks", record_steps)
    backend = DiffusersBackend.from_file(save_initial_weights(tmp_path, SDXL), device=CPU)
    image, mask, _ = tiny_models.make_scene()
    request = CropRequest(task="move", image=image, remove_mask=mask, insert_mask=mask.flip(1))
    options = EditOptions(steps=5)
    experiments.RemoveThenInsertEditor(backend).predict(request, options, lambda done, total: None)
    assert step_counts == [3, 2]

    table = experiments.compare_move_methods(backend, [experiments.generate_scene("tuning", 0, 64)], steps=2)
    assert len({row["move: all effects"] for row in table.values()}) == len(table) == 6


def test_metric_without_its_network_is_reported_as_not_computed(evaluate_job, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "dreamsim", None)
    results = evaluate_job("replace", "--limit 1 --metrics psnr dreamsim dino", "--dino", tmp_path)
    for name in ("DreamSim", "DINO"):
        assert results["metrics"][name]["mean"] is None and results["metrics"][name]["not_computed"]
    assert f"| DINO ↑ | {tmp_path} | | not computed |" in capsys.readouterr().out


def test_existing_results_and_unsuitable_options_are_refused(tmp_path, capsys):
    (tmp_path / "results.json").write_text("{}")
    removalbench = fixtures.write_removalbench(tmp_path / "set")
    refusals = {
        "--overwrite": ["remove", "-o", tmp_path],
        "evaluate remove or insert": ["move", "-o", tmp_path / "out", "--data", removalbench],
        "--rule applies to move only": ["remove", "-o", tmp_path / "out", "--rule", "time switch"],
    }
    for message, arguments in refusals.items():
        assert main(["eval", *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "results.json").read_text() == "{}"


def test_region_errors_are_pooled_over_images():
    region_psnr = RegionPSNR()
    target = torch.zeros(2, 2, 3)
    region = torch.ones(2, 2, dtype=torch.bool)
    region_psnr.add_errors("all", region, target + 0.1, target, target)
    region_psnr.add_errors("all", region, target + 0.1, target + 0.02**0.5 / 10, target)
    assert region_psnr.get_input_psnr("all") == pytest.approx(20, abs=1e-3)
    assert region_psnr.get_result_psnr("all") == pytest.approx(40, abs=1e-3)


@torch.no_grad()
def test_clip_and_dino_load_from_directories_and_compare_embeddings(tmp_path):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 16}
    models = {
        "clip": transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**shape)),
        "dino": transformers.ViTModel(transformers.ViTConfig(**shape)),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
        transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / name)
    metrics = get_metrics(str(tmp_path / "clip"), str(tmp_path / "dino"))
    functions, errors = load_metrics([metrics["clip"], metrics["dino"]], CPU)
    assert not errors
    image = torch.rand(1, 3, 40, 50)
    for compute_similarity in functions.values():
        assert compute_similarity(image, image) == pytest.approx(100)
        assert compute_similarity(image, 1 - image) < 99.99


@pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE")
def test_lpips_loads_its_linear_layers(monkeypatch):
    with torch.device("meta"):
        backbone = torchvision.models.alexnet()
    for parameter in backbone.features.to_empty(device="cpu").parameters():
        parameter.data.normal_(0, 0.05)
    monkeypatch.setattr(torchvision.models, "alexnet", lambda **_: backbone)
    compute_lpips = get_metrics()["lpips"].load_function(CPU)
    image = torch.rand(1, 3, 64, 64)
    assert compute_lpips(image, image) == 0 < compute_lpips(image, 1 - image)


def test_fid_of_shifted_features_is_the_squared_shift():
    features = torch.randn(50, 4, dtype=torch.float64)
    assert compute_frechet_distance(torch.stack([features + 1.5, features], 1)) == pytest.approx(4 * 1.5**2, abs=1e-3)
    with pytest.raises(ValueError, match="at least 2 images"):
        compute_frechet_distance(torch.zeros(1, 2, 4))
