"""The plugins of docs/extending.md on a Ray cluster."""

import pytest

from beacon_plugins import PLUGINS_PAGE, assert_all_plugins_ran, run_beacon_experiments
from doc_runner import write_files


@pytest.mark.slow
def test_plugins_run_on_a_cluster_without_a_shared_file_system(tmp_path_factory, monkeypatch):
    from ray_cluster import RayCluster

    with RayCluster(tmp_path_factory.mktemp("ray")) as cluster:
        cluster.start_head()
        cluster.start_worker()
        monkeypatch.chdir(cluster.home)
        write_files(PLUGINS_PAGE)

        def run_experiment(*arguments):
            process = cluster.start_command("run", *arguments, "--on", "ray")
            stderr = process.communicate(timeout=400)[1]
            assert process.returncode == 0, stderr

        assert_all_plugins_ran(*run_beacon_experiments(run_experiment))
