# The synchronous baseline of Lin et al.: the 20 agents of `paper` in lockstep, on an undirected graph.
# Takes about 10 s.
seed: 1
agents: 20
task: {kind: random-mdp, copies: 1}
learner: {kind: networked-actor-critic, form: printed}
exchange: {kind: push-sum, form: synchronous, graph: exponential, period: 10ms, jitter: 0%}
stop: {steps: 3_000}
