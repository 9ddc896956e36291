"""What each release saved still opens, and what it left unfinished is carried on from."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pins import RELEASE, assert_as_released, outcome, recorded, run
from released_files import LATER_CHECKPOINTS, OPENED, RESUMED, finish

RELEASED = recorded("files")


@pytest.fixture(autouse=True)
def among_the_saved_files(tmp_path, monkeypatch):
    shutil.copytree(RELEASE / "saved", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", sorted(RELEASED.keys() - RESUMED.keys() | OPENED.keys()))
def test_a_saved_file_gives_what_it_gave(name):
    case, tolerance = OPENED[name]
    assert_as_released(outcome(case), RELEASED[name], tolerance)


def mark(folder):
    """Lower the kept shards' log-probabilities by 1, which scoring again would undo. Returns the number of rows."""
    rows = 0
    for path in Path(folder).rglob("shard-*.parquet"):
        shard, metadata = pq.read_table(path), pq.read_metadata(path).metadata
        lowered = pa.array(shard["logprob"].to_numpy() - 1)
        shard = shard.set_column(shard.column_names.index("logprob"), "logprob", lowered)
        pq.write_table(shard.replace_schema_metadata({"calibrant": metadata[b"calibrant"]}), path)
        rows += len(shard)
    assert rows
    return rows


@pytest.mark.parametrize("folder", RESUMED)
def test_a_checkpoint_of_68b900e_opens_and_its_shards_are_scored_again(folder):
    prepare, _, tolerance = RESUMED[folder]
    prepare()
    mark(folder)
    assert_as_released(outcome(finish, folder), RELEASED[folder], tolerance)
    assert Path(folder).exists() == folder.endswith("checkpoint")


@pytest.mark.parametrize("folder", LATER_CHECKPOINTS)
def test_a_checkpoint_of_5a84ff0_keeps_its_shards_unless_they_are_a_language_models(folder):
    """The fixtures are the first model's first shard from each command, with the manifest."""
    prepare, command = LATER_CHECKPOINTS[folder]
    prepare()
    shutil.copytree(RELEASE.with_name("release-5a84ff0") / folder, folder)
    rows = mark(f"{folder}/0")
    resumed, fresh = (
        run(f"{command} --json {flags}")["json"]["models"]["m"] for flags in (f"--checkpoint {folder}", "")
    )
    expected = fresh["losses"]["log"]["raw"]["mean"] + rows / fresh["observations"] * (
        "window" not in fresh["settings"]
    )
    assert resumed["losses"]["log"]["raw"]["mean"] == pytest.approx(expected, rel=1e-5)
    assert resumed["settings"] == fresh["settings"]
