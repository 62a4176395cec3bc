# Partitions, the account and the GPU type belong under `cluster` in config/config.yaml.
__use_yte__: true
__definitions__:
  - import re, subprocess
  - has_short_job_retention = 0 < max(map(int, re.findall(r"MinJobAge *= *(\d+)", subprocess.getoutput("scontrol show config"))), default=0) <= 180

executor: slurm
jobs: 100
# For crashes only. A training that reaches its time limit requeues itself, which uses no retry.
retries: 2
slurm-requeue: true
# One language's failure does not stop the others.
keep-going: true
# A network file system can take this long to show a job's outputs on the login node.
latency-wait: 90
# With sacct, the plugin reports a cancelled job as running, and without an accounting database it waits indefinitely. So
# sacct is used only where MinJobAge is too short for squeue.
slurm-status-command: ?"sacct" if has_short_job_retention and not subprocess.getstatusoutput("sacct -nXj1")[0] else "squeue"
# One query covers all jobs, and the plugin slows it to every three minutes while no job finishes.
slurm-init-seconds-before-status-checks: 5
seconds-between-status-checks: 5
# The login node is shared.
local-cores: 4
# A shard is converted and packed in one job.
groups:
  convert: audio
  shard: audio
