"""Two single-threaded workers against one, on loopback: python benchmarks/cluster.py TEXT.jsonl

The workers are up and have imported torch before the clock starts. Each then loads distilgpt2 and scores its shards.
"""

import contextlib
import io
import sys

from distributed import Client, LocalCluster
from timing import best

from calibrant._cli import main


def warm():
    import numpy as np

    import calibrant.hf

    calibrant.hf.LanguageModel("distilbert/distilgpt2")
    calibrant.from_logits(np.zeros((1, 2), np.float32), [0])


def seconds(workers):
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with LocalCluster(n_workers=workers, threads_per_worker=1, host="127.0.0.1", **options) as cluster:
        with Client(cluster) as client:
            client.run(warm)

        def run():
            with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()) as out:
                main(
                    [
                        "evaluate",
                        "hf:distilbert/distilgpt2",
                        "--data",
                        sys.argv[1],
                        "--scheduler",
                        cluster.scheduler_address,
                    ]
                )
            assert "Verdict" in out.getvalue()

        return best(0, run=run)["run"]


if __name__ == "__main__":
    one, two = seconds(1), seconds(2)
    print(f"one worker {one:.0f} s, two workers {two:.0f} s: {one / two:.2f}x as fast")
