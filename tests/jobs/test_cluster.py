"""Real schedulers and worker processes, all on loopback."""

import os
import signal
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from worlds import assert_same, corpus, sentences

from calibrant._text.model import SHARD_CHARACTERS

distributed = pytest.importorskip("distributed")

import calibrant as cb
from calibrant._jobs import runners


@pytest.fixture(scope="module")
def cluster():
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", memory_limit=0, **options
    ) as made:
        yield made


def test_shards_of_files_give_the_single_process_result(cli, rng):
    for shard in range(3):
        logits, targets, documents = corpus(rng, documents=60)
        for name, scale in (("a", 1), ("b", 1.2)):
            cb.from_logits(logits * scale, targets, documents=documents + 50 * shard).save(f"{name}{shard}.parquet")
    command = ("evaluate", "a=a?.parquet", "b=b?.parquet", "--json")
    assert_same(cli(*command, "--workers", 2).json, cli(*command).json)


def test_an_unreadable_shard_is_named(cli, cluster):
    cb.Scores([-1.0]).save("part0.parquet")
    Path("part1.parquet").write_bytes(b"PAR1 cut short")
    assert (
        "part1.parquet is damaged" in cli("evaluate", "part*", "--scheduler", cluster.scheduler_address, status=2).err
    )


@pytest.mark.slow
def test_a_killed_workers_shard_is_redone_and_counted_once(cli, cluster, tiny_models, rng):
    Path("text.txt").write_text("\n".join(sentences(rng, 8 * SHARD_CHARACTERS // 30)))
    command, killed = ("evaluate", f"m=hf:{tiny_models[0]}", "--data", "text.txt", "--json"), []

    def kill_one():
        deadline = time.monotonic() + 120
        while not list(Path("kept").glob("0/shard-*")) and time.monotonic() < deadline:
            time.sleep(0.01)
        busy = next(worker.name for worker in cluster.scheduler.workers.values() if worker.processing)
        os.kill(cluster.workers[busy].pid, signal.SIGKILL)
        killed.append(len(list(Path("kept").glob("0/shard-*"))))

    (killer := threading.Thread(target=kill_one)).start()
    found = cli(*command, "--scheduler", cluster.scheduler_address, "--checkpoint", "kept").json
    killer.join()
    assert 0 < killed[0] < len(list(Path("kept").glob("0/shard-*")))
    assert_same(found, cli(*command).json, rel=1e-4)


def test_a_worker_that_lacks_the_model(cli, cluster):
    Path("model.csv").write_text("word,count\na,1\n")
    error = cli("evaluate", "model.csv", "--data", "model.csv", "--scheduler", cluster.scheduler_address, status=2).err
    assert "on a worker" in error and "model.csv" in error


def test_an_unreachable_scheduler(cli, monkeypatch):
    monkeypatch.setattr(runners, "CONNECT_SECONDS", 1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert (
            "cannot reach"
            in cli("evaluate", "x.csv", "--scheduler", f"tcp://127.0.0.1:{deaf.getsockname()[1]}", status=2).err
        )


def test_sources_that_are_cut_unevenly_are_still_paired(cli, rng):
    values = rng.exponential(size=(2, 90))
    for name, own, cuts in (("a", values[0], [30, 60]), ("b", values[1], [20, 70]), ("c", values[1], [45])):
        for number, part in enumerate(np.split(own, cuts)):
            np.savetxt(f"{name}{number}.csv", part, header="nll", comments="")
    for other in ("b?.csv", "c?.csv"):
        pair = cli("evaluate", "a?.csv", other, "--workers", 1, "--json").json["comparisons"][0]
        assert pair["difference"]["mean"] == pytest.approx(np.mean(values[0] - values[1]))
