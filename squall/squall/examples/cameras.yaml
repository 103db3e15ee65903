# Split learning: three slow cameras keep their frames and train one classifier with a faster node.
# Takes about 8 s.
seed: 1
agents: 4
speeds: [0.05, 0.05, 0.05, 1]
task: {kind: dataset, source: "squall_envs.dataset.samples:camera_frames"}
learner: {kind: torch, model: "squall_agent.learners.supervised.samples:camera_model", batch: 32}
exchange: {kind: split, sources: 3, objective: latency, window: 2}
network: {preset: wifi, loss: 1%}
stop: {rounds: 250}
