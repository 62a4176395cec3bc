"""On PYTHONPATH, this slows, hangs or crashes the training of real jobs, as INJECTED_FAULTS specifies."""

import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path

if "voxmake.pipeline.stages" in sys.orig_argv and {"train", "train_rank"} & set(sys.orig_argv):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    faults, step_counter = json.loads(os.environ["INJECTED_FAULTS"]), itertools.count(1)

    def inject_faults(*_):
        step = next(step_counter)
        time.sleep(faults.get("pause_s", 0))
        if step == faults.get("crash_at"):
            raise RuntimeError("an injected crash")
        if step == faults.get("hang_once_at") and not Path("hung").exists():
            Path("hung").touch()
            time.sleep(600)
        marker = Path(f"waiting-{os.getenv('RANK')}")
        if step == faults.get("wait_for_signal_once_at") and not marker.exists():
            marker.touch()
            signal.pause()

    register_optimizer_step_pre_hook(inject_faults)

if "snakemake" in sys.orig_argv:
    import asyncio

    # The SLURM plugin polls 10 s later each time that no job has finished, and has no option to prevent it.
    sleep = asyncio.sleep
    asyncio.sleep = lambda delay_s, *arguments: sleep(min(delay_s, 1), *arguments)
