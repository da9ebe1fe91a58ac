"""The `tailrace` command, instrumented to print its task and object counts on SIGUSR1."""

import asyncio
import gc
import signal
import sys

from tailrace.cli import main


def print_counts(*_: object) -> None:
    gc.collect()
    print("Counts", len(asyncio.all_tasks()), len(gc.get_objects()), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, print_counts)
    sys.exit(main())
