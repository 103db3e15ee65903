"""Plugins of every kind in the simulator, based on the code of docs/extending.md."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy import integrate

import squall
from beacon_plugins import PLUGINS_PAGE, assert_all_plugins_ran, assert_beacon_located
from doc_runner import write_files
from simulation import simulate
from squall.planning.loader import load_plan
from squall.planning.stored_settings import dump_settings


@pytest.fixture(autouse=True)
def _plugin_files():
    write_files(PLUGINS_PAGE)


def replace_in_file(file_name, old, new):
    text = Path(file_name).read_text()
    assert old in text
    Path(file_name).write_text(text.replace(old, new))


def test_all_six_plugins_record_metrics_and_convergence_requires_communication():
    gossip_run, air_run = simulate("beacon.yaml"), simulate("beacon-air.yaml")
    assert_all_plugins_ran(gossip_run.summary, air_run.summary)
    assert gossip_run.summary["network"]["jammed"] == gossip_run.summary["messages"]["dropped"]
    assert gossip_run.rows[len(gossip_run.rows) // 2]["agents"]["gap"]
    assert gossip_run.model["position"] == pytest.approx(np.tile(gossip_run.plan.task.position, (3, 1)), abs=0.01)
    assert simulate("beacon.yaml", "network.faults={kind: 'weather:Jammer', duty: 100%}").summary["score"] > 0.1
    assert simulate("beacon.yaml", "exchange.kind=none").summary["score"] > 0.1


def test_stored_experiment_with_plugins_reproduces_and_resumes_the_run():
    result = squall.run("beacon.yaml", out="run", overrides=["stop.rounds=20"])
    assert "Jammed" in result.report.read_text().title()
    assert simulate("run/experiment.yaml").summary["score"] == result.score
    resumed = squall.resume("run", overrides=["stop.rounds=200"])
    assert_beacon_located(resumed.summary)
    assert resumed.summary["network"]["jammed"] == pytest.approx(0.2 * resumed.summary["messages"]["sent"], rel=0.2)


def test_gossip_of_a_restarted_agent_is_accepted():
    """Its messages would be dropped as stale if its sequence numbers restarted at 1."""
    replace_in_file("broadcast.py", "        self.gap = np.abs(numbers - self.estimate).max()", "        self.gap += 1")
    overrides = ("faults=[{at: 2s, for: 1s, crash: 0}]", "stop={time: 4s}", "exchange.graph=ring", "network.faults=[]")
    received_count = simulate("beacon.yaml", *overrides).summary["agents"]["gap"][1]
    assert received_count == pytest.approx(300, rel=0.1)


def test_gossip_plugin_can_unicast_in_float16():
    replace_in_file(
        "broadcast.py", "return self.estimate", "return {self.seat.generator.choice(self.receivers): self.estimate}"
    )
    replace_in_file("broadcast.py", "    gap = 0.0", "    gap, dtype = 0.0, np.float16")
    run = simulate("average", "exchange.kind=broadcast:Settings", "task.size=1000", "network.loss=0")
    assert run.summary["messages"]["sent"] == 8 * 200
    assert 2000 < run.summary["messages"]["bytes"] / (8 * 200) < 2010
    assert np.ptp(run.model["values"], axis=0).max() < 0.01


def test_median_aggregator_is_applied_and_requires_a_digital_uplink():
    run = simulate("average", "exchange.kind=median:Settings", "stop.rounds=3")
    vectors = list(map(run.plan.task.vector, range(8)))
    np.testing.assert_allclose(run.model["values"][0], np.median(vectors, 0), atol=1e-6)
    with pytest.raises(squall.BadInput, match=r"exchange.uplink: 'over-the-air' bypasses the custom aggregator"):
        load_plan("air.yaml", ["exchange.kind=median:Settings"])


def test_damped_power_control_error_matches_closed_form():
    """Without noise, a symbol is scaled by g / E[g], where g = x / (x + damping) and x ~ Exp(1)."""
    mean, second_moment = (integrate.quad(lambda x, n=n: (x / (x + 0.1)) ** n * np.exp(-x), 0, 50)[0] for n in (1, 2))
    expected_error = (second_moment / mean**2 - 1) ** 0.5
    rule = "exchange.air.power_control={kind: 'damped:Settings', damping: 0.1}"
    agents = simulate("air.yaml", rule, "network.radio.power=1W").summary["air"]["agents"]
    assert np.mean([agent["error"] for agent in agents]) == pytest.approx(expected_error, rel=0.03)
    assert max(agent["silenced"] for agent in agents[1:]) == 0


def test_agent_with_a_lower_scaling_factor_is_underweighted():
    new_method = "    def scales(self, bids):\n        return super().scales(bids) * [[1], [0.5]]\n\n    def metrics"
    replace_in_file("damped.py", "    def metrics", new_method)
    rule = "exchange.air.power_control={kind: 'damped:Settings', damping: 1e-12}"
    run = simulate("air.yaml", rule, "agents=2", "stop.rounds=1", "network.radio={power: 1W, noise: 1e-30W}")
    first, second = map(run.plan.task.vector, range(2))
    np.testing.assert_allclose(run.model["values"][0], first + (second - first) / 4, atol=1e-3)
    assert run.slots[0]["error"] == pytest.approx(0.25 / 0.5**0.5, rel=1e-3)


def test_module_discovery_finds_exactly_the_imported_user_modules():
    def list_user_modules(experiment):
        return [path.name for path in load_plan(experiment).user_modules]

    assert list_user_modules("beacon.yaml") == ["beacon.py", "broadcast.py", "ranging.py", "weather.py"]
    Path("tools").mkdir()
    Path("tools/utils.py").write_text("import broadcast")
    replace_in_file("damped.py", "import squall", "import squall\nfrom tools import utils")
    assert list_user_modules("beacon-air.yaml") == ["beacon.py", "broadcast.py", "damped.py", "ranging.py", "tools"]


def test_same_named_module_is_loaded_from_the_directory_of_its_experiment():
    for directory, mixing in ("a", "0.25"), ("b", "0.75"):
        Path(directory).mkdir()
        Path(directory, "broadcast.py").write_text(Path("broadcast.py").read_text().replace("0.5", mixing))
        Path(directory, "e.yaml").write_text("{task: average, exchange: 'broadcast:Settings'}")
    assert [load_plan(f"{directory}/e.yaml").experiment.exchange.mixing for directory in "aba"] == [0.25, 0.75, 0.25]


def test_changing_the_kind_drops_the_keys_of_the_previous_kind():
    Path("plugin.yaml").write_text("{task: average, exchange: {kind: 'broadcast:Settings', mixing: 0.1, graph: ring}}")
    assert load_plan("plugin.yaml", ["exchange.kind=push-sum"]).experiment.exchange.graph.kind == "ring"
    assert load_plan("synchronous", ["exchange.kind=broadcast:Settings"]).experiment.exchange.mixing == 0.5
    assert load_plan("beacon.yaml", ["exchange.graph.kind=ring"]).experiment.exchange.graph.kind == "ring"


def test_plugin_keys_and_literals_keep_their_spelling():
    replace_in_file("broadcast.py", "= 0.5\n", "= 0.5\n    K: int = 1\n    pick: Literal['top_k', 'ALL'] = 'ALL'\n")
    replace_in_file("broadcast.py", "import squall", "import squall\nfrom typing import Literal")
    exchange = load_plan("beacon.yaml", ["exchange.K=3", "exchange.pick=top-k"]).experiment.exchange
    assert (exchange.K, exchange.pick) == (3, "top_k")


def test_plugin_learner_is_evaluated_with_its_predict_method():
    class ThresholdLearner(squall.Learner):
        layout = squall.Layout({"weights": squall.Segment((4,))})

        def initial(self):
            return np.zeros(4)

        def improve(self, shared, steps):
            return squall.Update(np.array([0, 0.3, 1, 1]) - shared.values)

    class Settings(squall.LearnerSettings):
        def build(self, task, agent, seed):
            return ThresholdLearner()

        def predict(self, arrays, batch):
            return (batch @ arrays["weights"] > 0).astype(int)

    task = {"kind": "gymnasium", "env": "CartPole-v1"}
    run_directory = squall.run({"task": task, "learner": Settings, "stop": {"rounds": 3}}).folder
    assert squall.evaluate(run_directory, episodes=2).score > 200


def test_plugin_learner_is_scored_by_the_dataset_task():
    class Perceptron(squall.Learner):
        def __init__(self, task, agent):
            self.task, self.agent = task, agent
            self.layout = squall.Layout({"weights": squall.Segment((task.schema.size,))})

        def initial(self):
            return np.zeros(self.layout.size)

        def improve(self, shared, steps):
            features, targets, *_ = self.task.shard(self.agent)
            return squall.Update((targets - (features @ shared.values > 0)) @ features, len(targets))

        def snapshot(self, values):
            *_, features, targets = self.task.shard(self.agent)
            return squall.Snapshot({}, {"tested": np.array([len(targets), ((features @ values > 0) != targets).sum()])})

    class Settings(squall.LearnerSettings):
        def build(self, task, agent, seed):
            return Perceptron(task, agent)

    samples = np.random.default_rng(0).normal(size=(2000, 5))
    task = {"kind": "dataset", "source": (samples, samples @ np.arange(5) > 0)}
    assert simulate({"task": task, "learner": Settings(), "stop": {"rounds": 30}}).summary["score"] > 0.95


def test_plugin_shared_task_learner_and_exchange_train_in_groups():
    """Only the first agent of each group is rewarded. The exchange copies its parameters to the second."""

    class BanditEnvironment(squall.Environment):
        def reset(self):
            return squall.View([np.zeros(64, int)] * 4)

        def step(self, actions):
            self.is_optimal = np.array([[1], [1], [2], [2]]) == actions.T
            return squall.Outcome(np.zeros(64, int), self.is_optimal * np.array([[1.0], [0], [1], [0]]), self.reset())

        def metrics(self):
            return {"score": self.is_optimal.mean()} if hasattr(self, "is_optimal") else {}

    class BanditTask(squall.SharedTask):
        agents, action_counts, groups = 4, (3,) * 4, {"left": [0, 1], "right": [2, 3]}

        def environment(self, env_count, generator):
            return BanditEnvironment()

    class BanditSettings(squall.SharedTaskSettings):
        def open(self, agent_count, seed, base_directory):
            return BanditTask()

    class SoftmaxLearner(squall.Learner):
        layout = squall.Layout({"logits": squall.Segment((3,))})

        def __init__(self, agent):
            self.agent, self.logits = agent, self.initial()

        def initial(self):
            return np.zeros(3)

        def policy(self):
            return lambda step, generator, logits=self.logits: (logits + generator.gumbel(size=(64, 3))).argmax(1)

        def improve(self, shared, steps):
            self.logits, delta = shared.values, np.zeros(3)
            for step in filter(lambda step: step.reward, steps):
                actions = np.frombuffer(step.actions, np.uint16).reshape(64, 4)[:, self.agent]
                delta += np.bincount(actions, np.frombuffer(step.reward), 3)
            return squall.Update(delta, policy=self.policy())

    class SoftmaxSettings(squall.LearnerSettings):
        def build(self, task, agent, seed):
            return SoftmaxLearner(agent)

    class CopyExchange(squall.Exchange):
        def __init__(self, seat):
            self.seat, self.parameters = seat, seat.initial

        def on_start(self, now):
            return [squall.SetTimer(now + self.seat.next_gap())]

        def on_timer(self, now, token):
            return [self.seat.learn(squall.Shared(self.parameters, now))]

        def on_update(self, now, update):
            self.parameters, sender = self.parameters + update.change, self.seat.agent
            messages = [
                squall.Message(f"agent-{sender}", f"agent-{receiver}", squall.Share(), self.parameters.tobytes())
                for receiver in self.seat.graph.out_neighbours[sender]
            ]
            return messages + self.on_start(now)

        def on_message(self, now, message):
            self.parameters = np.frombuffer(message.payload)
            return []

        def values(self):
            return self.parameters

    class CopySettings(squall.ExchangeSettings):
        def connect(self, agent_count, generator):
            return squall.Graph.from_edges(agent_count, [(0, 1)])

        def build(self, seat):
            return CopyExchange(seat)

    experiment = {"task": BanditSettings, "learner": SoftmaxSettings, "exchange": CopySettings, "stop": {"steps": 640}}
    assert simulate(experiment).summary["score"] == 1
    assert simulate(experiment, "exchange=none").summary["score"] == pytest.approx(2 / 3, abs=0.1)


def test_settings_objects_are_equivalent_to_yaml_sections():
    load_plan("beacon.yaml")  # Makes the plugin modules importable.
    from broadcast import Settings
    from weather import Jammer, Shortcuts

    sections = {"exchange": Settings(graph=Shortcuts(extra=2)), "network": {"faults": [Jammer(duty="20%")]}}
    from_objects = dump_settings(load_plan({"task": "average"} | sections))
    from_yaml = dump_settings(load_plan("beacon.yaml"))
    assert [from_objects[key] for key in sections] == [from_yaml[key] for key in sections]


@pytest.mark.parametrize(
    ("file_name", "old", "new", "message"),
    [
        (
            "beacon.yaml",
            "ranging:",
            "rangin:",
            r"learner.kind: cannot load 'rangin:Settings'.*put it in the experiment file's directory",
        ),
        ("beacon.yaml", "ranging:Settings", "ranging:Setings", r"ranging.py has no attribute 'Setings'"),
        ("beacon.yaml", "ranging:Settings", "ranging.py", r"For a plugin, write module:attribute"),
        ("beacon.yaml", "ranging:Settings", "ranging:Ranging", r"must be a subclass of squall.LearnerSettings"),
        (
            "beacon.yaml",
            "learning_rate: 0.3",
            "learning_ratee: 0.3",
            r"learner.learning_ratee: unknown key. Did you mean 'learning_rate'",
        ),
        ("beacon.yaml", "duty: 20%", "duty: 120%", r"network.faults.0.duty: "),
        ("beacon.yaml", "extra: 2", "extra: many", r"exchange.graph.extra: should be a valid integer"),
        (
            "beacon.yaml",
            "task: beacon:Settings",
            "task: average",
            r"learner.kind: this learner needs range measurements",
        ),
        ("ranging.py", "import squall", "import squall, nonesuch", r"Install 'nonesuch', which the module imports"),
        ("ranging.py", "import squall", "import squall; 1 / 0", r"ZeroDivisionError.*ranging.py:3\). Fix the module"),
        ("ranging.py", "import squall", "import squall; raise SystemExit(3)", r"SystemExit: 3"),
        ("ranging.py", "class Ranging(", "class Ranging((", r"SyntaxError"),
        (
            "ranging.py",
            "def build(",
            "def make(",
            r"has unimplemented abstract methods. Add `def build\(self, task, agent, seed\)`",
        ),
        ("ranging.py", "def improve(", "def learn(", r"failed in construction.*abstract.*improve"),
        ("ranging.py", "shared, steps)", "shared)", r"Write `def improve\(self, shared, steps\)`"),
        ("ranging.py", "return Ranging(", "Ranging(", r"returned a NoneType. Return an instance of .*squall.Learner"),
        ("ranging.py", "    layout =", "    layouts =", r"Ranging has no attribute `layout`"),
        (
            "ranging.py",
            "np.zeros(2)",
            "np.zeros(3)",
            r"initial returned float64 of shape \(3,\).*shape \(2,\), the size of the layout",
        ),
        ("beacon.py", "generator = agents,", "generator = None,", r"has agents=None"),
        ("beacon.py", "self.noise, seed", "self.nose, seed", r"task.kind: .* failed in `open`.*beacon.py:\d+"),
        ("broadcast.py", "sender, numbers)", "numbers)", r"Write `def absorb\(self, sender, numbers\)`"),
        ("broadcast.py", "Broadcast(seat, self)", "Broadcast", r"exchange.kind: .* returned the class Broadcast"),
        ("weather.py", "return ring +", "return", r"exchange.graph: the graph is not strongly connected"),
        ("weather.py", "(agent + 1) % agents", "agent + 1", r"exchange.graph: edge \[2, 3\] is out of range"),
        ("weather.py", "[] if is_jammed else [now]", "now", r"network.faults.0.kind: .*a list of the times"),
    ],
)
def test_invalid_plugin_is_rejected_with_one_message_before_the_run(file_name, old, new, message):
    replace_in_file(file_name, old, new)
    with pytest.raises(squall.BadInput, match=f"^beacon.yaml: .*{message}"):
        squall.run("beacon.yaml")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("file_name", "old", "new", "message"),
    [
        ("ranging.py", "squall.Update(", "(", "Ranging.improve returned a ndarray; expected squall.Update"),
        ("ranging.py", "* gradient)", "* gradient[:1])", r"returned a change of shape \(1,\)"),
        ("ranging.py", "self.compute_error(values)}", "values}", "cannot record metrics={'range_error'"),
        ("damped.py", "return change *", "return change[:, None] *", r"Damped.precode returned shape \(2, 2\)"),
        (
            "damped.py",
            "    def metrics",
            "    def scales(self, bids):\n        return 2 * super().scales(bids)\n\n    def metrics",
            "Damped.scales uses 4 times the power budget",
        ),
    ],
)
def test_invalid_return_value_fails_the_run_without_a_traceback(file_name, old, new, message):
    replace_in_file(file_name, old, new)
    summary = simulate("beacon-air.yaml").summary
    assert summary["status"] == "failed"
    assert re.search(message, summary["reason"])
    assert "Traceback" not in summary["reason"]
