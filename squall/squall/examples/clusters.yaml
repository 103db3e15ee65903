# Load balancing: nine clusters on a ring, three of them busy, learn by WPL when to forward a job.
# Takes about 3 s.
task: {kind: clusters, graph: ring, loads: [0.9, 0.9, 0.9, 0.3, 0.3, 0.3, 0.3, 0.3, 0.3]}
learner: {kind: wpl}
stop: {steps: 500_000}
