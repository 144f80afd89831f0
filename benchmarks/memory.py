"""Resident memory over 20,000 steps of the tiny recipe, with a milestone every 500.

python benchmarks/memory.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

STEPS, EVERY = 20_000, 2_000

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        flags = f"--recipe tiny --image-size 8 --threads 1 --steps {STEPS} --save-every 500 --keep 2"
        command = [sys.executable, "-m", "ddpm_trainer", "train", *flags.split(), "--out", out]
        run, log, mark = psutil.Popen(command, stdout=subprocess.DEVNULL), Path(out) / "metrics.jsonl", EVERY
        while run.poll() is None:
            time.sleep(0.5)
            lines = log.read_bytes().split(b"\n")[:-1] if log.exists() else []
            if lines and (step := json.loads(lines[-1])["step"]) >= mark - 200:
                print(f"step {step:,}: {run.memory_info().rss / 1e6:.1f} MB", flush=True)
                mark += EVERY
        sys.exit(run.returncode)
