"""ray_cluster.py MODEL PROMPT FOLDER: labels FOLDER/in on a new local cluster, once with the example and once
while an actor is killed. test_ray.py starts it, with the settings that keep Ray on this machine."""

import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import ray

from nibble.ray import Classifier

model, prompt, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])


class Mortal(Classifier):
    """The first actor to finish a second batch is killed before it can hand that over."""

    batches = 0

    def __call__(self, batch):
        labelled = super().__call__(batch)
        self.batches += 1
        with open(folder / "actors", "a") as log:
            print(os.getpid(), self._model.device, file=log)
        if self.batches == 2:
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
        example = runpy.run_path(str(Path(__file__).parents[2] / "examples/label_parquet.py"))
        example["main"](
            [model, f"{folder}/in", f"{folder}/example", "--labels=yes,no,very good", "--prompt", prompt]
        )
        ray.data.read_parquet(f"{folder}/in", override_num_blocks=8).map_batches(
            Mortal,
            fn_constructor_args=(model, ["yes", "no", "very good"], prompt),
            batch_format="pyarrow",
            batch_size=17,
            compute=ray.data.ActorPoolStrategy(size=2),
            num_cpus=1,
        ).write_parquet(f"{folder}/survived")
    finally:
        ray.shutdown()
