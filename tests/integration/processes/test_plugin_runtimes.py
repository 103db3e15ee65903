"""The plugins of docs/extending.md on the real-time runtimes."""

import pytest

from beacon_plugins import PLUGINS_PAGE, assert_all_plugins_ran, run_beacon_experiments
from commands import run_command
from doc_runner import write_files


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["local", pytest.param("docker", marks=pytest.mark.docker)])
def test_plugins_run_in_real_time(runtime, request):
    if runtime == "docker":
        request.getfixturevalue("engine")
    write_files(PLUGINS_PAGE)

    def run_experiment(*arguments):
        process = run_command("run", *arguments, "--on", runtime, timeout=800)
        assert process.returncode == 0, process.stderr

    assert_all_plugins_ran(*run_beacon_experiments(run_experiment))
