"""Migration of stored files from format 1, the format of squall 0.1.0. Legacy names appear only in this module."""

from collections.abc import Collection, Mapping
from typing import Any

RENAMED_KEYS = {
    "step": "learning_rate",
    "critic_step": "critic_learning_rate",
    "actor_step": "actor_learning_rate",
    "trace_decay": "gae_lambda",
    "standardise": "standardize",
    "server_step": "server_learning_rate",
    "server_optimiser": "server_optimizer",
    "decay": "learning_rate_decay_updates",
    "analyse_every": "analyze_every",
}
"""Maps legacy keys to current ones in `learner`, `learner.practice` and `exchange`. An entry applies only where one of
squall's own classes declares the current key."""
REMOVED_SPLIT_KEYS = {"jitter": "50%", "gaps": "uniform"}
"""The keys, with their defaults, that format 1 stores for the `split` exchange although they have no effect."""
MOVED_REFERENCES = {
    "squall.served:Rounds": "squall.exchanges:Rounds",
    "squall.served:Asynchronous": "squall.exchanges:Asynchronous",
}
"""Maps legacy `module:attribute` references to current ones."""
RENAMED_SPLIT_COST_KEYS = {"throughput": "seconds_per_batch"}
"""Maps legacy keys to current ones in `exchange.predicted` of a run's agreed.json."""


def rename_keys(section: Mapping[str, Any], new_keys: Mapping[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in section.items()}


def infer_learner_kind(array_names: Collection[str]) -> str:
    """Return a learner kind that can load a model with `array_names`, for files whose metadata names no kind."""
    return "ppo" if "blueprint" in array_names else "networked-actor-critic"


def upgrade_stored_experiment(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return the stored experiment `tree`, of any format, with the current keys. No plugin is imported."""
    tree = _translate_experiment(tree, RENAMED_KEYS, MOVED_REFERENCES)
    if _is_split(tree):
        tree["exchange"] = {key: value for key, value in tree["exchange"].items() if key not in REMOVED_SPLIT_KEYS}
    return tree


def to_format_1_experiment(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return the resolved experiment `tree` with the keys of format 1, so that its digest matches stored digests."""
    old_keys, old_references = ({new: old for old, new in table.items()} for table in (RENAMED_KEYS, MOVED_REFERENCES))
    tree = _translate_experiment(tree, old_keys, old_references)
    if _is_split(tree):
        tree["exchange"] |= REMOVED_SPLIT_KEYS
    return tree


def _translate_experiment(
    tree: Mapping[str, Any], keys: Mapping[str, str], references: Mapping[str, str]
) -> dict[str, Any]:
    def translate_section(section: Mapping[str, Any]) -> dict[str, Any]:
        # A plugin's keys are its own, unless it subclasses Rounds or Asynchronous and so has a server optimizer.
        if ":" in section.get("kind", "") and section.keys().isdisjoint({"server_optimiser", "server_optimizer"}):
            return dict(section)
        translated = rename_keys(section, keys)
        if (kind := section.get("kind", "")) in references:
            translated["kind"] = references[kind]
        if section.get("practice"):
            translated["practice"] = translate_section(section["practice"])
        if kind == "mixed":
            translated["players"] = list(map(translate_section, section["players"]))
        return translated

    return {
        name: translate_section(value) if name in ("learner", "exchange") and isinstance(value, Mapping) else value
        for name, value in tree.items()
    }


def _is_split(tree: Mapping[str, Any]) -> bool:
    return isinstance(exchange := tree.get("exchange"), Mapping) and exchange.get("kind") == "split"
