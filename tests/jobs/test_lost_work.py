"""Nothing that took time to make, or that was there before, is lost."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from worlds import assert_same, only, sentences, zipf

import calibrant as cb
from calibrant._base import compiling, usable_cpus
from calibrant._base.options import ClusterOptions
from calibrant._jobs import runners
from calibrant._jobs.sources import Source

COMMAND = [sys.executable, "-m", "calibrant"]
SCORE = ("score", "m.csv", "--data", "d.txt", "-o", "out.parquet")
posix = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and devices")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.csv").write_text("word,count\nfox,3\nowl,1\n")
    Path("d.txt").write_text("fox\nowl\n")
    Path("a.csv").write_text("logprob\n-1\n-2\n")


@pytest.fixture
def no_model_loads(monkeypatch):
    monkeypatch.setattr(Source, "load", lambda source: pytest.fail("a model was loaded"))


def stalled(*arguments):
    """A command that has started to score, and goes no further."""
    script = (
        "import sys, time, calibrant._cli as cli, calibrant as cb\n"
        "cb.Table.log_prob = lambda *_: print(flush=True) or time.sleep(600)\n"
        "cli.main(sys.argv[1:])"
    )
    process = subprocess.Popen([sys.executable, "-c", script, *arguments], stdout=subprocess.PIPE)
    assert process.stdout.readline()
    return process


@pytest.mark.parametrize("command", [SCORE, ("evaluate", "m.csv", "--data", "d.txt", "--checkpoint", "kept")])
def test_a_second_writer_is_refused_and_a_lock_dies_with_its_process(cli, command):
    with stalled(*command) as first:
        try:
            assert "another run is writing" in cli(*command, status=2).err
        finally:
            first.kill()
    cli(*command)
    assert not list(Path().glob(".calibrant*"))


@pytest.mark.parametrize("place", ["nowhere/out", ".", "m.csv", "d.txt", "link"])
@pytest.mark.parametrize("command", [("score", "-o"), ("calibrate", "-o"), ("evaluate", "--report")])
def test_an_output_is_checked_before_scoring_and_is_never_an_input(cli, no_model_loads, command, place):
    Path("link").symlink_to("d.txt")
    error = cli(command[0], "m.csv", "--data", "d.*", command[1], place, status=2).err
    assert "cannot write" in error or "also an input" in error
    assert Path("d.txt").read_text() == "fox\nowl\n"


def test_a_language_model_beside_an_ngram_is_refused_before_either_loads(cli, no_model_loads):
    cb.NGram.fit(["fox", "owl"]).save("grams")
    assert "cannot be paired" in cli("evaluate", "hf:any", "grams", "--data", "d.txt", status=2).err


@posix
def test_a_closed_pipe_or_a_full_disk_keeps_the_report_and_fails_no_gate():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed, open("/dev/full", "w") as full:
        for stream, report in ((closed, "closed.md"), (full, "full.md")):
            command = [*COMMAND, "evaluate", "a.csv", "--report", report]
            done = subprocess.run(command, stdout=stream, stderr=subprocess.PIPE, text=True)
            assert Path(report).exists() and done.returncode != 1 and "Traceback" not in done.stderr
    assert done.returncode == 2


def test_a_bug_is_no_failed_gate(cli, monkeypatch):
    monkeypatch.setattr(cb.Table, "log_prob", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in cli(*SCORE, status=3).err


@pytest.mark.parametrize("command", [("sample", "m.csv", "-n"), ("evaluate", "g", "--data", "d.txt", "--samples")])
def test_a_huge_number_of_samples_meets_a_limit(cli, command):
    cb.NGram.fit(["fox", "owl"]).save("g")
    assert "100,000,000" in cli(*command, 10**13, status=2).err


def test_code_compiles_where_no_cache_can_be_written(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    assert compiling.compiled(lambda x: x + 1)(1) == 2


@posix
def test_workers_share_only_the_processors_that_are_allowed(monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2})
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = dict(os.environ)
    with runners.open_runner(ClusterOptions(workers=1)) as runner:
        assert runner.call(partial(os.getenv, "OMP_NUM_THREADS")) == str(usable_cpus()) == "3"
        with pytest.raises(cb.CalibrantError, match="TimeoutError: its own"):
            runner.call(partial(exec, "raise TimeoutError('its own')"))
    assert {name: value for name, value in os.environ.items() if "DASK" not in name}.items() <= before.items()


@posix
@pytest.mark.slow
def test_an_interrupt_with_workers_is_one_line(rng):
    pytest.importorskip("distributed")
    texts = sentences(rng, 2000)
    cb.NGram.fit(texts).save("g")
    Path("d.txt").write_text("\n".join(texts * 500))
    # A job that a shell runs in the background starts with Ctrl-C ignored.
    script = "import signal, calibrant._cli as c; signal.signal(signal.SIGINT, signal.default_int_handler); c.main()"
    command = [sys.executable, "-c", script, "score", "g", "--data", "d.txt", "-o", "out", "--workers", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while not list(Path().glob("out.parts/shard*")) and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)
        error = process.communicate()[1]
    assert process.returncode == 130 and len(error.splitlines()) == 1, error


def test_a_calibrated_table_under_a_non_local_loss_is_the_same_in_two_shards(monkeypatch):
    table = cb.Table(np.arange(200), zipf(200))
    cb.calibrate(table, table.sample(20_000, rng=0)).save("mended")
    Path("d.txt").write_text("\n".join(map(str, table.sample(3000, rng=1))))
    whole = cb.run("mended", "d.txt", loss="quadratic")
    monkeypatch.setattr("calibrant._jobs.scoring.jobs.OUTCOME_SHARD_CHARACTERS", 5000)
    assert only(whole).observations == 3000
    assert_same(cb.run("mended", "d.txt", loss="quadratic").to_dict(), whole.to_dict())
