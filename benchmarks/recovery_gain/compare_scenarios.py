"""Runs tool-eval-bench's multi-turn scenarios on tailrace, llama-server's chat route and forge's proxy.

    cd benchmarks && python -m recovery_gain.compare_scenarios UPSTREAM_URL OUTPUT_DIRECTORY [FLAG ...]

Each FLAG is passed to tool-eval-bench, such as `--short`. Each server's report is written to OUTPUT_DIRECTORY.
"""

import argparse
import json
import subprocess
from pathlib import Path

from recovery_gain.caching_proxy import TIMEOUT_SECONDS
from recovery_gain.servers import SAMPLING, TOOLS_DIRECTORY, start_targets

BENCH_PYTHON = TOOLS_DIRECTORY / "tool-eval-bench" / "bin" / "python"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("upstream_url", help="a running llama-server, such as http://127.0.0.1:8080")
    parser.add_argument("output_directory", type=Path)
    options, extra_flags = parser.parse_known_args()
    options.output_directory.mkdir(parents=True, exist_ok=True)
    with start_targets(options.upstream_url, options.output_directory) as (targets, _):
        for name, target in targets.items():
            report_path = options.output_directory.resolve() / f"scenarios-{name}.json"
            # Without --base-url and --no-probe-engine, it would probe other ports and routes.
            command = [BENCH_PYTHON, "-m", "tool_eval_bench", "run", "--model", "default"]
            command += ["--base-url", target.base_url, "--no-probe-engine"]
            command += ["--no-warmup", "--no-preflight", "--seed", "1", "--timeout", str(TIMEOUT_SECONDS)]
            command += ["--backend-kwargs", json.dumps(SAMPLING | {"max_tokens": 400}), "--json-file", report_path]
            command += [f"--header={header}={value}" for header, value in target.headers.items()]
            subprocess.run([*command, *extra_flags], cwd=options.output_directory, check=True)
            scores = json.loads(report_path.read_text())["scores"]
            print(f"{name}: {scores['total_points']} of {scores['max_points']} points", flush=True)


if __name__ == "__main__":
    main()
