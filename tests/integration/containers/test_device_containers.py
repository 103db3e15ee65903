"""User code, data and requirements in containers, both under `--on docker` and as manually started devices."""

import io
import json
import shutil
import tarfile
import time
import uuid
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import squall
from commands import wait_until
from rover_example import OPTIMAL_GEARS, ROVER_DIRECTORY
from squall.deployment.docker import ensure_image
from squall.planning.loader import load_plan
from squall.planning.stored_settings import dump_settings

pytestmark = [pytest.mark.docker, pytest.mark.slow]

HOME = "/home/rover"
PAUSE_SECONDS = 60
# Each device steps a single environment in real time. Agent 4 is 10 times slower than the others.
TASK_PER_AGENT = {
    agent: {"kwargs": {"terrain": agent, "only_one": True, "seconds_per_step": 0.1 if agent == 4 else 0.01}}
    for agent in range(5)
}


def build_archive(files):
    """Return a tar archive that, when extracted at /, writes `files` (content by relative path) below HOME."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(f"{HOME}/{name}")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def download_files(container, directory):
    """Return the content of the files in HOME/`directory`, by their path relative to that directory's parent."""
    with tarfile.open(fileobj=io.BytesIO(b"".join(container.get_archive(f"{HOME}/{directory}")[0]))) as tar:
        return {entry.name: tar.extractfile(entry).read() for entry in tar if entry.isfile()}


class IsolatedNetwork:
    """A Docker network without an external route, whose containers share no volume. `stack` removes them all."""

    def __init__(self, docker_client, stack):
        self.docker_client, self.stack = docker_client, stack
        self.image = ensure_image(load_plan(ROVER_DIRECTORY / "rover.yaml"), docker_client)
        self.network = docker_client.networks.create(f"squall-test-{uuid.uuid4().hex[:8]}", internal=True)
        stack.callback(self.network.remove)

    def start_container(self, files, *command, entrypoint=None, alias=None):
        container = self.docker_client.containers.create(
            self.image, command, entrypoint=entrypoint, user="0", working_dir=HOME, init=True, network=self.network.name
        )
        self.stack.callback(container.remove, force=True)
        self.stack.callback(lambda: print(command, container.logs().decode()[-3000:]))
        container.put_archive("/", build_archive(files))
        self.network.disconnect(container)
        self.network.connect(container, aliases=[alias] if alias else None)
        container.start()
        return container

    def get_address(self, container):
        container.reload()
        return container.attrs["NetworkSettings"]["Networks"][self.network.name]["IPAddress"]

    def restart_at_new_address(self, container):
        """Emulate a power failure, so that peers receive no TCP reset. An unrelated container takes the old address."""
        old_address = self.get_address(container)
        self.network.disconnect(container)
        container.kill()
        unrelated_container = self.start_container({}, "infinity", entrypoint=["sleep"])
        self.network.connect(container)
        container.start()
        assert self.get_address(unrelated_container) == old_address != self.get_address(container)


def execute_squall(container, *arguments, detach=True):
    """Run `squall` in a shell of `container`, with its output in the container's log, and return the exit code."""
    script = " ".join(["python -P -m squall", *arguments, ">/proc/1/fd/1 2>&1"])
    return container.exec_run(["sh", "-c", script], detach=detach).exit_code


def read_jsonl(container, path):
    """Return the complete rows of the file `path` in `container`, or no rows if it does not exist."""
    exit_code, content = container.exec_run(["cat", path])
    return [] if exit_code else [json.loads(line) for line in content.splitlines(keepends=True) if line.endswith(b"\n")]


def predict_gears(result, agent):
    return squall.load(result.folder).predict(np.eye(5, dtype=np.float32), agent=agent).tolist()


@pytest.mark.timeout(1800)
def test_five_devices_learn_by_gossip_and_by_rounds_despite_a_reboot_and_a_paused_laptop(docker_client):
    user_files = {name: (ROVER_DIRECTORY / name).read_bytes() for name in ("rover.py", "gears.ini")}
    experiment = dump_settings(load_plan(ROVER_DIRECTORY / "rover.yaml"))
    experiment |= {"task_per_agent": TASK_PER_AGENT, "folder": None, "exchange": None}
    with ExitStack() as stack:
        network = IsolatedNetwork(docker_client, stack)
        laptop_files = user_files | {"rover.yaml": json.dumps(experiment).encode()}
        laptop = network.start_container(laptop_files, "infinity", entrypoint=["sleep"], alias="laptop")
        assert execute_squall(laptop, "certs rover.yaml exchange=push-sum", detach=False) == 0
        devices = [
            network.start_container(
                user_files | download_files(laptop, f"certs/agent-{agent}"), "join", f"agent-{agent}", "--allow=rover"
            )
            for agent in TASK_PER_AGENT
        ]
        assert not any(container.attrs["Mounts"] for container in (laptop, *devices))

        def train_with_faults(exchange, stop):
            arguments, started_at = f"rover.yaml exchange={exchange} 'stop={stop}'", int(time.time())
            execute_squall(laptop, "monitor", arguments, f"--out={exchange}")
            if exchange == "rounds":
                execute_squall(laptop, "server", arguments)

            def poll_round_count(agent):
                time.sleep(1)  # Limits the rate of `docker exec` calls.
                rows = read_jsonl(laptop, f"{exchange}/metrics.jsonl")
                return (rows[-1]["agents"]["rounds"][agent] or 0) if rows else 0

            wait_until(lambda: poll_round_count(2) >= 3, timeout_seconds=300)
            rounds_before_reboot = poll_round_count(2)
            laptop.pause()
            network.restart_at_new_address(devices[2])
            time.sleep(PAUSE_SECONDS)
            laptop.unpause()
            assert [device.wait(timeout=500)["StatusCode"] for device in devices] == [0] * 5
            wait_until(lambda: not laptop.exec_run(["test", "-e", f"{exchange}/report.html"]).exit_code)
            for name, content in download_files(laptop, exchange).items():
                Path(name).parent.mkdir(parents=True, exist_ok=True)
                Path(name).write_bytes(content)
            result = squall.Result.open(exchange)
            print(result, result.events(), result.summary["agents"], [row["missing"] for row in result.rounds()])
            assert (result.status, result.summary["lost"], result.summary["connected"]) == ("finished", [], True)
            assert result.summary["agents"]["rounds"][2] > rounds_before_reboot + 3
            assert b"resuming from the local checkpoint" in devices[2].logs(since=started_at)
            return result

        gossip_result = train_with_faults("push-sum", "{time: 240s}")
        assert gossip_result.summary["agents"]["reachable"] == [5] * 5
        assert [predict_gears(gossip_result, agent) for agent in TASK_PER_AGENT] == [OPTIMAL_GEARS] * 5
        for device in devices:
            device.start()
        rounds_result = train_with_faults("rounds", "{rounds: 16}")
        assert sum(4 in row["missing"] for row in rounds_result.rounds()) <= 2
        assert predict_gears(rounds_result, 0) == OPTIMAL_GEARS


def test_docker_run_gets_user_code_data_and_requirements_and_code_changes_need_no_rebuild(capfd):
    shutil.copytree(ROVER_DIRECTORY, "project")
    overrides = ["agents=2", "task_per_agent=null", "exchange=rounds", "stop={rounds: 12}"]
    original = squall.run("project/rover.yaml", on="docker", overrides=overrides)
    capfd.readouterr()
    module_path = Path("project/rover.py")
    module_path.write_text(module_path.read_text().replace("float(action ==", "-float(action !="))
    modified = squall.run("project/rover.yaml", on="docker", overrides=overrides)
    assert "Building" not in capfd.readouterr().err
    assert original.score > 0 >= modified.score


def test_image_key_sets_the_base_image(docker_client):
    from squall_runtime.launchers.docker_images import select_base_image

    tag = f"squall-test-{uuid.uuid4().hex[:8]}"
    dockerfile = f"FROM {select_base_image(docker_client, ())}\nRUN python -m venv /custom\n"
    dockerfile += "ENV PATH=/custom/bin:$PATH FROM_CUSTOM_IMAGE=1\nUSER 1234\n"
    docker_client.images.build(fileobj=io.BytesIO(dockerfile.encode()), tag=tag, rm=True)
    Path("image_probe.py").write_text(
        "import os, pathlib\nfrom squall_envs.average import AverageSettings\n"
        "assert os.getcwd() != '/squall/inputs' or os.environ['FROM_CUSTOM_IMAGE']\n"
        "assert pathlib.Path('notes/a.txt').read_text() == 'a'\n"
    )
    Path("notes").mkdir()
    Path("notes/a.txt").write_text("a")
    task = "image_probe:AverageSettings"
    experiment = {"agents": 2, "task": task, "image": tag, "data": "notes", "stop": {"rounds": 50}}
    try:
        assert squall.run(experiment, on="docker").score < 1e-6
    finally:
        for image in (*docker_client.images.list(f"squall:*-{tag}"), docker_client.images.get(tag)):
            docker_client.images.remove(image.tags[0])
