"""ray_cluster.py MODEL PROMPT FOLDER: runs the example on a new local cluster, and kills an actor midway.

test_ray.py starts it, with the settings that keep Ray on this machine.
"""

import importlib
import os
import signal
import sys
import tempfile
from pathlib import Path

import ray

from nibble.ray import Classifier

model, prompt, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])


class Mortal(Classifier):
    """One actor is killed when it has scored a later batch, before it can hand that over."""

    def __call__(self, batch):
        labelled, later = super().__call__(batch), (folder / "actors").exists()
        with open(folder / "actors", "a") as log:
            print(os.getpid(), self._model.device_description, file=log)
        if later:
            try:
                (folder / "killed").touch(exist_ok=False)
            except FileExistsError:
                return labelled
            os.kill(os.getpid(), signal.SIGKILL)
        return labelled


with tempfile.TemporaryDirectory() as scratch:  # a short path, as Ray's sockets need
    ray.init(
        address="local",
        num_cpus=3,
        num_gpus=0,
        resources={"TPU": 0},  # a TPU's kind would be asked of the cloud's metadata server
        include_dashboard=False,
        object_store_memory=100 << 20,
        _temp_dir=scratch,
    )
    try:
        assert ray.util.get_node_ip_address() == "127.0.0.1"
        sys.path.append(str(Path(__file__).parents[3] / "examples"))
        example = importlib.import_module("label_parquet")
        example.Classifier = Mortal
        options = ["--labels=yes,no,very good", "--prompt", prompt, "--actors=2"]
        example.main([model, f"{folder}/in", f"{folder}/out", *options])
    finally:
        ray.shutdown()
