"""The registry of built-in components: the `module:attribute` of the settings class for each value of `kind`.

Like a plugin, a class is imported only when an experiment names it.
"""

from collections.abc import Mapping

from squall_core.config.settings import ComponentSettings
from squall_core.graphs import GRAPHS, GraphSettings
from squall_core.interfaces.exchange_settings import BaseExchangeSettings
from squall_core.interfaces.learner import LearnerSettings
from squall_core.interfaces.task import TaskSettings
from squall_core.wireless.power_control import POWER_CONTROLS, PowerControlSettings

TASKS = {
    "average": "squall_envs.average:AverageSettings",
    "clusters": "squall_envs.games.load_balancing:LoadBalancingSettings",
    "dataset": "squall_envs.dataset.settings:DatasetSettings",
    "game": "squall_envs.games.settings:GameSettings",
    "gymnasium": "squall_envs.gymnasium_env.task:GymnasiumSettings",
    "microgrid": "squall_envs.mdp.microgrid:MicrogridSettings",
    "pettingzoo": "squall_envs.pettingzoo_env.task:PettingZooSettings",
    "pong": "squall_envs.pong.task:PongSettings",
    "random-mdp": "squall_envs.mdp.random_mdp:RandomMdpSettings",
    "table": "squall_envs.mdp.tabular:TabularMdpSettings",
}
LEARNERS = {
    "a3c": "squall_agent.learners.on_policy.settings:A3cSettings",
    "actor-critic": "squall_agent.learners.on_policy.settings:ActorCriticSettings",
    "giga": "squall_agent.learners.games.settings:GigaSettings",
    "idle": "squall_agent.learners.constant:ConstantLearnerSettings",
    "iga": "squall_agent.learners.games.settings:IgaSettings",
    "independent-q": "squall_agent.learners.games.settings:IndependentQSettings",
    "joint-action-q": "squall_agent.learners.games.settings:JointActionQSettings",
    "k-means": "squall_agent.learners.supervised.settings:KMeansSettings",
    "least-squares": "squall_agent.learners.supervised.settings:LeastSquaresSettings",
    "logistic": "squall_agent.learners.supervised.settings:LogisticSettings",
    "minimax-q": "squall_agent.learners.games.settings:MinimaxQSettings",
    "mixed": "squall.config.per_agent_learner:PerAgentLearnerSettings",
    "nash-q": "squall_agent.learners.games.settings:NashQSettings",
    "networked-actor-critic": "squall_agent.learners.networked.settings:NetworkedSettings",
    "own-fits": "squall_agent.learners.supervised.settings:LocalRegressionSettings",
    "ppo": "squall_agent.learners.on_policy.settings:PpoSettings",
    "svm": "squall_agent.learners.supervised.settings:SvmSettings",
    "torch": "squall_agent.learners.supervised.settings:TorchSettings",
    "wolf-iga": "squall_agent.learners.games.settings:WolfIgaSettings",
    "wpl": "squall_agent.learners.games.settings:WplSettings",
}
EXCHANGES = {
    "asynchronous": "squall.exchanges:Asynchronous",
    "none": "squall_agent.exchanges.local_only:LocalOnlySettings",
    "push-sum": "squall_agent.exchanges.gossip.settings:PushSumSettings",
    "rounds": "squall.exchanges:Rounds",
    "split": "squall_agent.split.settings:SplitSettings",
}
FAMILIES: dict[str, tuple[type[ComponentSettings], Mapping[str, str]]] = {
    "task": (TaskSettings, TASKS),
    "learner": (LearnerSettings, LEARNERS),
    "exchange": (BaseExchangeSettings, EXCHANGES),
    "graph": (GraphSettings, GRAPHS),
    "power_control": (PowerControlSettings, POWER_CONTROLS),
}
"""The base class and the built-in kinds of each section that has a `kind`, by section name."""
