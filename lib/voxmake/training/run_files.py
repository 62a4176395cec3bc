"""The names of a run's files. The planner and the reports read them too, so this module imports no torch."""

# In a run's directory, which training/ links to.
METRICS_FILE = "metrics.tsv"
SOFTWARE_FILE = "software.txt"
RUN_LOCK_FILE = "lock"
# In the output of the train stage: the name of that directory.
RUN_NAME_FILE = "run.txt"
# In the outputs of the `train` and `average` stages.
EPOCHS_FILE = "epochs.tsv"
