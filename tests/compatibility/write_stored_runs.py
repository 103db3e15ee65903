"""Write the archives of stored runs that test_stored_runs.py opens.

Run it with the release whose format is to be pinned: `python write_stored_runs.py OUTPUT_DIRECTORY`.
The archives in format_1/ were written by commit 6cdfb0e and must never be regenerated.

Each archive holds a project directory: the user's modules, the run in `run/`, and `expected.json` with the
predictions and evaluation scores that the release computed. ROOT_PLACEHOLDER replaces the project's absolute
path. Reports and TensorBoard files are omitted, because squall regenerates them.
"""

import contextlib
import json
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np

import squall

ROOT_PLACEHOLDER = "/PROJECT_ROOT"
SQUALL_COMMAND = [sys.executable, "-m", "squall"]
UNLIMITED = {"time": "10h"}

USER_MODULE = """
import numpy as np
import squall
from gymnasium.spaces import flatdim
from torch import nn


class Policy(nn.Module):
    def __init__(self, observation_space, action_space):
        super().__init__()
        self.body = nn.Linear(flatdim(observation_space), 8)
        self.policy, self.value = nn.Linear(8, flatdim(action_space)), nn.Linear(8, 1)

    def forward(self, observations):
        features = self.body(observations).tanh()
        return self.policy(features), self.value(features)


class Median(squall.Aggregator):
    changes = ()

    def add(self, change, weight):
        self.changes += (change,)

    def take(self):
        changes, self.changes = self.changes, ()
        return np.median(changes, axis=0) if changes else None


class MedianRounds(squall.Rounds):
    def aggregator(self):
        return Median()


class Scaling(squall.Learner):
    layout = squall.Layout({"factor": squall.Segment((1,))})

    def __init__(self, step):
        self.step = step

    def initial(self):
        return np.zeros(1)

    def improve(self, shared, steps):
        return squall.Update(self.step * (3 - shared.values))


class ScalingSettings(squall.LearnerSettings):
    step: float = 0.1

    def build(self, task, agent, seed):
        return Scaling(self.step)

    def predict(self, arrays, batch):
        return arrays["factor"] * np.asarray(batch)
"""

TABLE = {"kind": "dataset", "file": "table.csv", "label": "label"}
SITES = {"kind": "dataset", "source": "squall_envs.dataset.samples:site_measurements"}
CAMERAS = {"kind": "dataset", "source": "squall_envs.dataset.samples:camera_frames"}
CAMERA_MODEL = {"kind": "torch", "model": "squall_agent.learners.supervised.samples:camera_model"}
CARTPOLE = {"kind": "gymnasium", "env": "CartPole-v1", "copies": 2}
SPREAD = {"kind": "pettingzoo", "env": "mpe2.simple_spread_v4", "copies": 4}
ADVERSARY = {"kind": "pettingzoo", "env": "mpe2.simple_adversary_v3", "copies": 4}
SMALL_PPO = {"kind": "ppo", "hidden": [8], "horizon": 16, "step": 0.004, "trace_decay": 0.9}
PIXEL_A3C = {"kind": "a3c", "filters": [2, 2], "hidden": [4], "standardise": False}
PRACTICE = {"initial": 8, "every": 2, "steps": 8, "batch": 4, "step": 2e-5, "gate": {"least": -1}}
PONG = {"kind": "pong", "variants": "easy", "copies": 2}

generator = np.random.default_rng(0)
TABLE_ROWS = [[0.5, -1.0, "red"], [-2.0, 0.25, "blue"], [1.5, 1.5, "green"], [-0.5, 2.0, "red"]]


def draw_batch(*shape):
    return generator.normal(size=shape).round(2).tolist()


# By name: the experiment, and the batch to predict on (None for a model without predictions).
FINISHED_RUNS = {
    "tabular-policy": ({"agents": 3, "task": "microgrid", "stop": {"steps": 12_000}}, [0, 1, 2, 3]),
    "matrix-game": (
        {"task": {"kind": "game", "name": "rock-paper-scissors"}, "learner": ["wpl", "iga"]}
        | {"stop": {"steps": 6000}},
        [0],
    ),
    "networked-mlp": (
        {"task": SPREAD, "learner": {"kind": "networked-actor-critic", "hidden": [8], "critic_step": 2}}
        | {"stop": {"steps": 200}},
        draw_batch(6, 18),
    ),
    "networked-custom": (
        {"task": SPREAD, "learner": {"kind": "networked-actor-critic", "model": "user_code:Policy"}}
        | {"stop": {"steps": 200}},
        draw_batch(6, 18),
    ),
    "ppo": ({"agents": 2, "task": CARTPOLE, "learner": SMALL_PPO, "stop": {"rounds": 4}}, draw_batch(8, 4)),
    "ppo-custom": (
        {"agents": 2, "task": CARTPOLE, "learner": {"kind": "ppo", "model": "user_code:Policy"}}
        | {"stop": {"rounds": 3}},
        draw_batch(8, 4),
    ),
    "ppo-groups": (
        {"task": ADVERSARY, "learner": SMALL_PPO, "exchange": "rounds", "stop": {"steps": 400}},
        draw_batch(6, 8),
    ),
    "actor-critic-continuous": (
        {"agents": 2, "task": CARTPOLE | {"env": "Pendulum-v1"}, "stop": {"rounds": 3}}
        | {"learner": {"kind": "actor-critic", "hidden": [8], "standardise": "each-episode"}},
        draw_batch(6, 3),
    ),
    "logistic": ({"agents": 2, "task": TABLE, "stop": {"rounds": 20}}, TABLE_ROWS),
    "k-means": (
        {"agents": 2, "task": TABLE, "learner": {"kind": "k-means", "clusters": 3}, "stop": {"rounds": 20}},
        TABLE_ROWS,
    ),
    "own-fits": (
        {"agents": 3, "task": SITES, "learner": "own-fits", "exchange": "push-sum", "stop": {"rounds": 20}},
        [[0.2, 0.4], [0.7, 0.1]],
    ),
    "torch": (
        {"agents": 2, "task": TABLE, "learner": {"kind": "torch", "hidden": [8]}, "stop": {"rounds": 20}},
        TABLE_ROWS,
    ),
    "average": ({"agents": 3, "task": "average", "stop": {"rounds": 10}}, None),
    "custom-learner": (
        {"agents": 2, "task": "average", "learner": {"kind": "user_code:ScalingSettings", "step": 0.2}}
        | {"exchange": {"kind": "user_code:MedianRounds", "server_step": 0.5, "decay": 7}}
        | {"stop": {"rounds": 10}},
        [1.0, 2.0],
    ),
}

LOSSY = {"delay": "0ms..5ms", "loss": "10%"}
INTERRUPTED_RUNS = {
    "none": {"agents": 2, "task": {"kind": "game", "name": "soccer"}, "learner": "minimax-q"},
    "push-sum": {"agents": 3, "task": "microgrid", "learner": {"actor_step": 0.5}, "network": LOSSY},
    "push-sum-neural": {"task": SPREAD, "learner": {"hidden": [8]}},
    "rounds": {"agents": 2, "task": CARTPOLE, "learner": SMALL_PPO, "network": LOSSY}
    | {"exchange": {"kind": "squall.served:Rounds", "server_optimiser": "adam", "server_step": 0.01}},
    "rounds-groups": {"task": ADVERSARY, "learner": SMALL_PPO, "exchange": "rounds"},
    "rounds-adaptive": {"agents": 2, "task": TABLE, "exchange": {"local_steps": "adaptive"}},
    "rounds-filtered": {"agents": 2, "task": TABLE, "exchange": {"significance": "10%"}},
    "over-the-air": {"agents": 2, "task": TABLE, "exchange": {"uplink": "over-the-air"}},
    "asynchronous": {"task": PONG, "learner": PIXEL_A3C | {"practice": PRACTICE}}
    | {"exchange": {"kind": "squall.served:Asynchronous", "analyse_every": 2, "decay": 50}},
    "split": {"agents": 3, "task": CAMERAS, "learner": CAMERA_MODEL}
    | {"exchange": {"kind": "split", "sources": 2, "objective": "throughput"}},
}


def write_inputs(experiment):
    text = json.dumps(experiment)
    Path("input.yaml").write_text(text)
    if "user_code" in text:
        Path("user_code.py").write_text(USER_MODULE)
    if "table.csv" in text:
        points = np.random.default_rng(1).normal(size=(120, 2)).round(2)
        colors = ["red", "green", "blue"] * 40
        lines = [
            f"{x},{y},{color},{'yes' if x + y > 0 else 'no'}" for (x, y), color in zip(points, colors, strict=True)
        ]
        Path("table.csv").write_text("\n".join(["x,y,color,label", *lines]))


def wait_for_metrics(path, line_count):
    while not (path.exists() and len(path.read_bytes().splitlines()) >= line_count):
        time.sleep(0.002)


def write_finished_run(experiment, batch):
    write_inputs(experiment)
    squall.run("input.yaml", out="run")
    expected = {"batch": batch}
    if batch is not None:
        expected["predictions"] = squall.load("run").predict(batch, agent=0).tolist()
    with contextlib.suppress(squall.BadInput):
        expected["evaluation"] = squall.evaluate("run", episodes=2, seed=5).score
    Path("expected.json").write_text(json.dumps(expected))


def write_interrupted_run(experiment):
    write_inputs(experiment | {"stop": UNLIMITED})
    with subprocess.Popen([*SQUALL_COMMAND, "run", "input.yaml", "--out", "run"]) as process:
        wait_for_metrics(Path("run/metrics.jsonl"), 2)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130


def write_sweep():
    write_inputs({"agents": 3, "task": "microgrid", "stop": {"steps": 3000}})
    grid = {"learner.critic_step": [0.5, 1], "exchange.kind": ["push-sum", "rounds"]}
    squall.sweep("input.yaml", grid, seeds=2, out="run")


def write_device_state():
    """Kill every node of a run under `hosts`, which leaves their state directories."""
    hosts = {"monitor": {"listen": "127.0.0.1:7400"}}
    write_inputs({"agents": 2, "task": TABLE, "hosts": hosts, "stop": {"time": "8s"}})
    subprocess.run([*SQUALL_COMMAND, "certs", "input.yaml"], check=True)
    commands = [["monitor", "--out", "run"], ["server"], ["agent", "--id", "0"], ["agent", "--id", "1"]]
    processes = [subprocess.Popen([*SQUALL_COMMAND, *command, "input.yaml"]) for command in commands]
    wait_for_metrics(Path("run/metrics.jsonl"), 40)
    for process in processes:
        process.kill()
        process.wait()


def strip_metadata(member):
    member.uname, member.gname, member.mtime = "", "", 0
    return member


def write_archive(archive_path, write_project, *arguments):
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        write_project(*arguments)
        with tarfile.open(archive_path, "w:xz") as archive:
            for path in sorted(filter(Path.is_file, Path().rglob("*"))):
                if path.suffix in (".html", ".squall", ".pyc", ".pem") or path.parts[0] == "certs":
                    continue
                if path.suffix in (".yaml", ".json", ".csv"):
                    path.write_bytes(path.read_bytes().replace(root.encode(), ROOT_PLACEHOLDER.encode()))
                archive.add(path, filter=strip_metadata)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).absolute()
    for name, arguments in FINISHED_RUNS.items():
        write_archive(output_directory / f"finished-{name}.tar.xz", write_finished_run, *arguments)
    for name, experiment in INTERRUPTED_RUNS.items():
        write_archive(output_directory / f"interrupted-{name}.tar.xz", write_interrupted_run, experiment)
    write_archive(output_directory / "sweep.tar.xz", write_sweep)
    write_archive(output_directory / "devices.tar.xz", write_device_state)
