"""Time a feature beside its baseline. Calls alternate, so that machine load affects both equally."""

import time
import tracemalloc

import numpy as np


def best_times(*tasks, seconds=1.0):
    """Return the minimum time of each task in seconds, after a warm-up call that compiles."""
    for task in tasks:
        task()
    best = np.full(len(tasks), np.inf)
    start = time.perf_counter()
    rounds = 0
    while rounds < 3 or time.perf_counter() - start < seconds:
        rounds += 1
        for k, task in enumerate(tasks):
            turn = time.perf_counter()
            while (began := time.perf_counter()) - turn < 0.005:  # short work repeats, so that it runs warm
                task()
                best[k] = min(best[k], time.perf_counter() - began)
    return best


def peak_bytes(task):
    tracemalloc.start()
    task()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def heading(title):
    print(f"\n{title:<46}{'time':>11}  {'baseline':<27}{'ratio':>7}{'target':>8}")


def report(case, seconds, baseline, ratio, target=None):
    duration_text = (
        "" if seconds is None else f"{seconds * 1e3:,.2f} ms" if seconds < 0.1 else f"{seconds:.2f} s"
    )
    goal = "" if target is None else f"{target:>8g}{'  MISSED' * bool(ratio > target)}"
    print(f"{case:<46}{duration_text:>11}  {baseline:<27}{ratio:>7.2f}{goal}", flush=True)


def race(case, task, baseline, peer, target=None, count=1):
    """Report the time of ``task`` over that of ``count`` calls of ``peer``."""
    # A short peer is repeated, so that it runs as warm as it would in the loop it stands for.
    repeats = min(count, 50)
    seconds, peer_seconds = best_times(task, lambda: [peer() for _ in range(repeats)])
    report(case, seconds, baseline, seconds / (peer_seconds * count / repeats), target)
