"""The directory in which a run stores its settings, logs, checkpoints and model. docs/runs.md describes each file."""

EXPERIMENT_FILE, METRICS_FILE, SUMMARY_FILE = "experiment.yaml", "metrics.jsonl", "summary.json"
MODEL_FILE, REPORT_FILE, CHECKPOINT_DIRECTORY = "model.safetensors", "report.html", "checkpoints"
LOG_FILES = {name: f"{name}.jsonl" for name in ("rounds", "air", "similarity", "events")}
LOCK_FILE, SHARED_METADATA_FILE, CODE_FILE, SWEEP_FILE = ".lock", "agreed.json", "code.json", "sweep.json"
LIVE_FILE, TENSORBOARD_FILE = "live.json", "events.out.tfevents.squall"
COMPARISON_FILES = (REPORT_FILE, "runs.csv", "conditions.csv", "curves.csv")
"""The files that a report on several runs writes."""
RUN_FILES = (
    EXPERIMENT_FILE,
    METRICS_FILE,
    SUMMARY_FILE,
    MODEL_FILE,
    REPORT_FILE,
    CHECKPOINT_DIRECTORY,
    LOCK_FILE,
    SHARED_METADATA_FILE,
    LIVE_FILE,
    TENSORBOARD_FILE,
    *LOG_FILES.values(),
)
"""The entries that a run may create. Any of them marks a directory as occupied."""
