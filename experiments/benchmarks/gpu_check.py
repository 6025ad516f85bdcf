"""Check a GPU machine within ten minutes, and write a Markdown report.

python experiments/benchmarks/gpu_check.py [--report FILE] [options of accelerator.py]

It runs the benchmark at Qwen2.5-1.5B's shape alone, then tests/cuda beside a short `vrec run`. The exit
status is 1 if one of them fails. Without a GPU it rehearses the same steps on the CPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

_ROOT = Path(__file__).resolve().parents[2]
_STEP_TIMEOUT_SECONDS = 290  # two steps follow each other
_LOG_LINES = 30
_SHORT_RUN = [
    *("run", "quickstart", "data.max_train_rows=1024", "data.max_eval_rows=128", "sasrec.schedule.epochs=1"),
    *(f"{stage}.epochs=1" for stage in ("warmup", "rl", "pretrain", "joint")),
]
# Description, section and key of the benchmark's result, and what an H100 should reach.
_MEASUREMENTS = [
    ("Update of 16 rows: speed-up over the released procedure", "update_16", "speedup", "at least 4"),
    ("Update of 128 rows: speed-up over the released procedure", "update_128", "speedup", "at least 8"),
    ("Model FLOP utilisation through DeepSpeed", "deepspeed_128", "model_flop_utilisation", "at least 0.3"),
    ("Search in batches: milliseconds per user", "search", "batched_milliseconds_per_user", "at most 5"),
    ("Search for one user: milliseconds", "search", "one_user_milliseconds", "at most 100"),
]


@dataclass(frozen=True)
class StepResult:
    name: str
    status: str
    seconds: float
    stdout: str
    stderr: str


def run_step(name: str, *arguments: str, **variables: str) -> StepResult:
    """Run Python with `arguments`, and end it and its child processes after the timeout."""
    started, environment = time.monotonic(), os.environ | variables
    print(f"Running: {name}", file=sys.stderr)
    process = psutil.Popen(
        [sys.executable, *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    try:
        stdout, stderr = process.communicate(timeout=_STEP_TIMEOUT_SECONDS)
        status = "passed" if process.returncode == 0 else f"failed with exit status {process.returncode}"
    except subprocess.TimeoutExpired:
        for member in [*process.children(recursive=True), process]:
            member.kill()
        (stdout, stderr), status = process.communicate(), "timed out"
    return StepResult(name, status, time.monotonic() - started, stdout, stderr)


def format_measurements(results: dict[str, Any]) -> list[str]:
    lines = [
        f"Device: {results['device']}",
        "",
        "| Measurement | Value | Target on an H100 |",
        "|---|---|---|",
    ]
    for description, section, key, target in _MEASUREMENTS:
        value = results[section][key]
        lines.append(f"| {description} | {'unknown' if value is None else f'{value:.3g}'} | {target} |")
    return [*lines, "", "```json", json.dumps(results, indent=2), "```", ""]


def format_report(benchmark: StepResult, *others: StepResult) -> str:
    lines = ["# GPU check", "", "| Step | Status | Seconds |", "|---|---|---|"]
    lines += [f"| {step.name} | {step.status} | {step.seconds:.0f} |" for step in (benchmark, *others)]
    lines += [
        "",
        *(format_measurements(json.loads(benchmark.stdout)) if benchmark.status == "passed" else []),
    ]
    for step in others if benchmark.status == "passed" else (benchmark, *others):
        log = (step.stderr + step.stdout).splitlines()[-_LOG_LINES:]
        lines += [f"## Output of {step.name}", "", "```", *log, "```", ""]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    options, benchmark_options = parser.parse_known_args()
    script = str(Path(__file__).with_name("accelerator.py"))
    benchmark = run_step("benchmark", script, "--json", "--data=demo", *benchmark_options)
    pytest = ["-m", "pytest", "-q", "--numprocesses=auto", "--maxprocesses=8", str(_ROOT / "tests/cuda")]
    with tempfile.TemporaryDirectory() as storage, ThreadPoolExecutor() as pool:
        variables = {"VREC_STORAGE": storage, "MLFLOW_TRACKING_URI": "", "RAY_ADDRESS": "local"}
        tests = pool.submit(run_step, "tests/cuda", *pytest)
        run = pool.submit(run_step, "vrec run", "-m", "vrec_platform", *_SHORT_RUN, **variables)
        steps = [benchmark, tests.result(), run.result()]
    options.report.write_text(report := format_report(*steps), "utf-8")
    print(report)
    sys.exit(any(step.status != "passed" for step in steps))


if __name__ == "__main__":
    main()
