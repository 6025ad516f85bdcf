"""The host memory that `--dry-run` expects for a run, against the run's measured peak. Needs Linux.

python experiments/benchmarks/host_memory.py RECIPE [key=value ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

GIB = 2**30
_SAMPLE_INTERVAL_SECONDS = 1.0


def measure_tree_bytes(process: psutil.Process) -> int:
    """Return the proportional set size of `process` and its descendants, which counts shared pages once."""
    total_bytes = 0
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total_bytes += member.memory_full_info().pss
    return total_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("arguments", nargs="+", help="those of `vrec run`")
    command = [sys.executable, "-m", "vrec_platform", "run", *parser.parse_args().arguments, "--json"]
    with tempfile.TemporaryDirectory() as store_directory:
        environment = os.environ | {"VREC_STORAGE": store_directory}
        plan = json.loads(subprocess.check_output([*command, "--dry-run"], env=environment))
        process, peak_bytes = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL), 0
        while process.poll() is None:
            peak_bytes = max(peak_bytes, measure_tree_bytes(process))
            time.sleep(_SAMPLE_INTERVAL_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    estimate = plan["resources"]["host_memory"]
    sizes = {
        "minimum": estimate["minimum_bytes"],
        "expected": estimate["expected_bytes"],
        "measured": peak_bytes,
    }
    print(json.dumps({f"{name}_gib": round(size / GIB, 2) for name, size in sizes.items()}))


if __name__ == "__main__":
    main()
