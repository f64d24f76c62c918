"""Labels the rows of Parquet files on a Ray cluster: the running one, or else a new one on this machine.

python examples/label_parquet.py HuggingFaceTB/SmolLM2-135M-Instruct reviews/ labelled/ \\
    --labels positive,negative --raw --prompt 'Review: I loved it.
Sentiment: positive

Review: It was awful.
Sentiment: negative

Review: {text}
Sentiment: '
"""

import argparse

import ray

from nibble.ray import Classifier


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a hub name, or a path that every machine has")
    parser.add_argument("input", help="a Parquet file, or a folder of them")
    parser.add_argument("output", help="a folder for the labelled files")
    parser.add_argument("--labels", required=True, help="with commas between them")
    parser.add_argument("--prompt", required=True, help="with a {column} for each cell")
    parser.add_argument("--raw", action="store_true", help="use the prompt with no chat template")
    parser.add_argument("--actors", type=int, default=1, help="copies of the model")
    parser.add_argument("--cpus", type=int, default=1, help="for each actor")
    parser.add_argument("--gpus", type=float, default=0, help="for each actor")
    given = parser.parse_args(arguments)

    ray.data.read_parquet(given.input).map_batches(
        Classifier,
        fn_constructor_args=(given.model, given.labels.split(","), given.prompt),
        fn_constructor_kwargs={"raw": given.raw},
        batch_format="pyarrow",
        batch_size=2048,
        compute=ray.data.ActorPoolStrategy(size=given.actors),
        num_cpus=given.cpus,
        num_gpus=given.gpus,
    ).write_parquet(given.output)


if __name__ == "__main__":
    main()
