"""The memory that `evaluate` takes as its count grows. All arguments go to that command.

    python -m benchmarks.score_memory results/photos --count 50000 --out scored

The samples are mapped from a file, whose pages the system takes back at need. So this reports the memory that is not a
file's, which psutil tells apart on Linux.
"""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def main() -> None:
    process = subprocess.Popen([sys.executable, "-m", "ddpm_trainer", "evaluate", *sys.argv[1:]])
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            memory = psutil.Process(process.pid).memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
        time.sleep(0.1)
    print(f"\nAt most {peak / 1e6:,.0f} MB of memory that is no file's.")
    raise SystemExit(process.returncode)


if __name__ == "__main__":
    main()
