"""Labelling Parquet files on a real local Ray cluster."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from nibble import Device, Error, Model
from nibble.ray import Classifier

pytestmark = pytest.mark.unsanitized
LABELS, PROMPT, ROWS, TOO_LONG = ["yes", "no", "very good"], "{stars}: {text}", 8400, 77
TABLE = pyarrow.table(
    {
        "id": range(ROWS),
        "stars": [None if i % 50 == 0 else i % 5 for i in range(ROWS)],
        "text": ["x" * 2000 if i == TOO_LONG else f"very {i} " + "good " * (i % 3) for i in range(ROWS)],
    }
)


def test_a_cluster_gives_the_scores_of_one_process_even_if_an_actor_is_killed(tiny, build_dir, tmp_path):
    with Model(tiny, "cpu") as model:
        expected = model.classify(TABLE.to_pylist(), LABELS, PROMPT, on_note=lambda note: None)
    (tmp_path / "in").mkdir()
    for first in range(0, ROWS, 2100):
        parquet.write_table(TABLE.slice(first, 2100), tmp_path / f"in/{first}.parquet")
    # Without this file Ray asks the clouds' metadata servers where it runs, even with statistics off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps it to loopback
        "PYTHONPATH": str(build_dir / "python"),
        # The time goes into starting workers, seconds each: start few, keep them, and wait for them.
        "RAY_DATA_PARQUET_FOOTER_NUM_ACTORS": "1",
        "RAY_enable_worker_prestart": "0",
        "RAY_kill_idle_workers_interval_ms": "0",
        "RAY_worker_register_timeout_seconds": "300",
        "RAY_memory_monitor_refresh_ms": "0",  # other programs' memory must not cost a worker
    }
    script = Path(__file__).parents[1] / "support/ray_cluster.py"
    command = [sys.executable, script, tiny, PROMPT, tmp_path]
    for _ in range(3):  # Ray gives a node a fixed 30 s to start, which a busy machine can miss
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=500)
        if "timed out during startup" not in done.stderr:
            break
    assert done.returncode == 0, done.stderr[-4000:]

    assert (tmp_path / "killed").exists()
    actors = set((tmp_path / "actors").read_text().splitlines())
    assert len(actors) >= 2
    assert all("(1 thread)" in actor for actor in actors)
    got = parquet.read_table(tmp_path / "out").sort_by("id")
    assert got.select(TABLE.column_names).equals(TABLE)
    scores = np.column_stack([got[f"p_{label}"].to_numpy() for label in LABELS])
    np.testing.assert_array_equal(scores, expected)
    labels = [None if i == TOO_LONG else LABELS[best] for i, best in enumerate(expected.argmax(1))]
    assert got["label"].to_pylist() == labels
    assert [i for i, error in enumerate(got["error"].to_pylist()) if error] == [TOO_LONG]


def test_numpy_batches_prefixes_and_cutting(tiny):
    batch = {"text": np.array(["good", "x" * 2000], object), "label": np.array([1, 0])}
    got = Classifier(tiny, LABELS, "{text}", truncate=True, prefix="new_", device="cpu")(batch)
    assert list(got) == [
        "text",
        "label",
        *(f"new_{name}" for name in ("label", "p_yes", "p_no", "p_very good", "error", "cut_bytes")),
    ]
    assert got["new_error"].tolist() == [None, None]
    assert got["new_cut_bytes"][0] == 0 < got["new_cut_bytes"][1]
    with pytest.raises(Error, match="'label' already"):
        Classifier(tiny, LABELS, "{text}", device="cpu")(batch)
    with pytest.raises(Error, match="no column 'body', only 'text', 'label'"):
        Classifier(tiny, LABELS, "{body}", device="cpu")(batch)
    with pytest.raises(Error, match="are the same"):
        Classifier(tiny, ["a", " a"], "{text}", raw=True, device="cpu")
    spaced = Classifier(
        tiny, [f" {label}" for label in LABELS], "{text}", truncate=True, prefix="new_", device="cpu"
    )
    np.testing.assert_array_equal(spaced(batch)["new_p_no"], got["new_p_no"])
    assert Classifier(tiny, LABELS, PROMPT, device="cpu")(TABLE.slice(0, 0)).num_rows == 0


def test_exact_adds_the_mass(tiny):
    masses = []
    with Model(tiny, "cpu") as model:
        model.classify(["good"], LABELS, on_mass=masses.append)
    got = Classifier(tiny, LABELS, "{text}", exact=True, device="cpu")(pyarrow.table({"text": ["good", ""]}))
    assert got["mass"].to_pylist() == [*masses, None]


def test_an_actor_with_a_gpu_takes_a_device_that_works_and_says_why(tiny, caplog):
    with Device("auto", 2) as best:
        expected = best.description
    with (
        mock.patch("nibble.ray.ray") as actor,
        mock.patch("nibble.ray.library.nb_device_passed_over", return_value=b"the card is too old"),
    ):
        actor.get_runtime_context().get_assigned_resources.return_value = {"GPU": 1, "CPU": 2}
        Classifier(tiny, LABELS, "{text}")
    assert caplog.messages == [f"running on {expected}: the card is too old"]
