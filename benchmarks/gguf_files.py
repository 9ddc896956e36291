"""Scoring a GGUF file with the audit, against `llama-perplexity` of the same build. Both are whole commands.

    python benchmarks/gguf_files.py LLAMA_PERPLEXITY MODEL.gguf TEXT.txt

Linux only, for the peak memory.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import ratios, turns

program, model, text = sys.argv[1:]
threads, found, peaks = str(len(os.sched_getaffinity(0))), {}, {}


def output(name, *command):
    with tempfile.TemporaryFile("w+") as out:
        process = subprocess.Popen(command, stdout=out, stderr=subprocess.DEVNULL if "--json" in command else out)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{name} failed")
        peaks[name] = usage.ru_maxrss / 1024
        out.seek(0)
        return out.read()


def ours(name="Calibrant", data=text):
    flags = ["--data", data, "--protocol", "llama.cpp", "--threads", threads, "--json"]
    result = json.loads(output(name, sys.executable, "-m", "calibrant", "evaluate", f"m={model}", *flags))
    found[name] = result["models"]["m"]["perplexity"]["mean"]


def theirs():
    said = output("llama-perplexity", program, "-m", model, "-f", text, "-c", "512", "-t", threads)
    found["llama-perplexity"] = float(re.search(r"Final estimate: PPL = (\S+)", said)[1])


times = turns(5, **{"Calibrant": ours, "llama-perplexity": theirs})
for name, seconds in times.items():
    print(f"{name}: {min(seconds):.1f} s at best; {peaks[name]:.0f} MB at the peak; perplexity {found[name]:.4f}")
print("Calibrant takes", ratios(times, *times))
with tempfile.TemporaryDirectory() as folder:
    (longer := Path(folder, "longer.txt")).write_text(Path(text).read_text() * 4)
    ours("longer", longer)
print(f"Calibrant on four times the text: {peaks['longer']:.0f} MB at the peak")
