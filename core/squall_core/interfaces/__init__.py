"""The interfaces that built-in components and plugins implement.

An experiment combines three components. Each has a settings class, which is a section of the experiment file and
also the component's factory.

- A task (`task`, `environment`) provides the data or environments, and scores the run.
- A learner (`learner`) computes an agent's local updates to the shared vector, the flat array of parameters
  that the agents synchronize (`parameter_layout`).
- An exchange (`exchange`, `exchange_settings`) holds that vector, schedules the local updates, and combines them
  across agents, by gossip or through a parameter server (`aggregator`).

Read those modules first. The others define optional capabilities and the types that connect the components.
"""
