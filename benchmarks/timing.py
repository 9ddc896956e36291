"""What the benchmarks share. Peers take turns within one run, so that their ratio survives a noisy machine."""

import statistics
import subprocess
import sys
import threading
import time


def turns(rounds, **peers):
    """Each function's time in seconds in every round, after one to warm up."""
    times = {name: [] for name in peers}
    for _ in range(rounds + 1):
        for name, function in peers.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    return {name: found[1:] or found for name, found in times.items()}


def best(rounds=5, **peers):
    """Each function's least time."""
    return {name: min(found) for name, found in turns(rounds, **peers).items()}


def ratios(times, name, peer):
    """In words, how one function's time compares with its peer's in the same rounds."""
    found = [own / other for own, other in zip(times[name], times[peer], strict=True)]
    return f"{statistics.median(found):.2f}x in the median round ({min(found):.2f} to {max(found):.2f})"


def _megabytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field)) / 1024


def peak_megabytes():
    """The most that this process has had resident. Linux only."""
    return _megabytes("VmHWM")


def extra_megabytes(function):
    """How far resident memory rises during a call, read every millisecond. Linux only."""
    readings, done = [_megabytes("VmRSS")], threading.Event()

    def watch():
        while not done.wait(0.001):
            readings.append(_megabytes("VmRSS"))

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    function()
    done.set()
    watcher.join()
    return max(readings) - readings[0]


def apart(script, *arguments, **options):
    """The numbers that a script prints when run in a new process."""
    return list(map(float, subprocess.check_output([sys.executable, script, *map(str, arguments)], **options).split()))
