from pathlib import Path

import pytest
from comfyui_path import CANDIDATE_DIRECTORIES, COMFYUI_DIRECTORY

HOST_TESTS_DIRECTORY = Path(__file__).parent / "host"
executed_files = set()


def pytest_addoption(parser):
    parser.addoption(
        "--require-host",
        action="store_true",
        help="where ComfyUI is installed, fail unless every file in tests/host that needs no GPU ran a test",
    )


def pytest_runtest_logreport(report):
    if report.when == "call" and not report.skipped:
        executed_files.add(Path(report.fspath).name)


def list_unexecuted_host_files(config):
    if not (COMFYUI_DIRECTORY and config.getoption("--require-host")):
        return []
    names = {path.name for path in HOST_TESTS_DIRECTORY.rglob("test_*.py") if "gpu" not in path.name}
    return sorted(names - executed_files)


def pytest_sessionfinish(session):
    if session.exitstatus == pytest.ExitCode.OK and list_unexecuted_host_files(session.config):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if not COMFYUI_DIRECTORY:
        searched = " or ".join(map(str, CANDIDATE_DIRECTORIES))
        terminalreporter.write_line(f"Skipped tests/host: ComfyUI was not found in {searched}. Set COMFYUI_DIR.")
    if names := list_unexecuted_host_files(config):
        terminalreporter.write_line(f"FAILED --require-host: no test ran in {', '.join(names)}", red=True)
