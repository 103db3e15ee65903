# The 20-agent push-sum actor-critic of Lin et al. as published: the critics reach consensus, as in Figure 1.
# Takes about 10 s.
seed: 1
agents: 20
task: {kind: random-mdp, copies: 1}
learner: {kind: networked-actor-critic, form: printed}
# Updates are 0.5 to 1.5 ticks apart and delays are 0 to 2 ticks. The paper does not specify its graph.
exchange: {kind: push-sum, form: printed, graph: exponential, period: 10ms, jitter: 50%}
network: {delay: 0ms..20ms}
stop: {steps: 3_000}
