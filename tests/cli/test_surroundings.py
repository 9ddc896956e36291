"""Runs in odd surroundings: a full disk, a signal, a compiler that is off, and names that shells and pages act on."""

import errno
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import calibrant as cb
from calibrant._base import compiling
from calibrant._files.open import containers

COMMAND = [sys.executable, "-m", "calibrant"]


def fill_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_temporary_folder_is_named(cli, monkeypatch):
    import bz2

    Path("s.csv.bz2").write_bytes(bz2.compress(b"nll\n1\n"))
    monkeypatch.setattr(containers, "unpack", fill_disk)
    assert "set TMPDIR" in cli("evaluate", "s.csv.bz2", status=2).err


def test_a_kernel_runs_though_its_cache_cannot_be_written(monkeypatch):
    monkeypatch.setattr(compiling.FunctionCache, "save_overload", fill_disk)
    assert compiling.compiled(lambda x: x + 1)(1) == 2


def test_a_compiler_that_is_turned_off_is_named(cli):
    np.savez("r.npz", logits=np.zeros((2, 3)), targets=[0, 1])
    done = subprocess.run(
        [*COMMAND, "evaluate", "r.npz"], env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, capture_output=True
    )
    assert done.returncode == 2 and b"unset NUMBA_DISABLE_JIT" in done.stderr


def test_termination_leaves_no_temporary_file(tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*COMMAND, "evaluate", "-"], stdin=subprocess.PIPE, env=environment) as process:
        while not list(tmp_path.glob("*/copy")) and process.poll() is None:
            time.sleep(0.05)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM and not list(tmp_path.iterdir())


def test_a_report_may_have_a_long_name(cli):
    Path("s.csv").write_text("nll\n1\n2\n")
    cli("evaluate", "s.csv", "--report", name := "木" * 80 + ".md")
    assert Path(name).exists() and "too long" in cli("evaluate", "s.csv", "--report", "x" * 300 + ".md", status=2).err


@pytest.mark.parametrize("name", ["می\u200cرود.npz", "left\u200emark.npz"])
def test_the_printed_command_runs_whatever_the_path(cli, rng, name):
    logits = rng.normal(size=(3000, 5))
    np.savez(name, logits=4 * logits, targets=(logits + rng.gumbel(size=logits.shape)).argmax(axis=1))
    cli("evaluate", name, "--report", "r.md")
    command = re.search(r"calibrant calibrate .*", Path("r.md").read_text("utf-8"))[0]
    words = subprocess.run(["bash", "-c", f"printf '%s\\n' {command}"], capture_output=True, check=True).stdout
    assert words.decode().splitlines()[2] == name


def test_links_and_emoji_stay_text_in_markdown(cli):
    cb.evaluate({"https://a.example www.b.example :smile:": cb.Scores([-1, -2])}).report("r.md")
    text = Path("r.md").read_text()
    assert "smile" in text and not re.search(r"://|www\.|:smile:", text)
