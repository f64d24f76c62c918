"""The reference device as a user meets it. The family tests compare its logits with transformers'."""

import numpy as np
import pytest

from nibble import Model


def answer(folder, device, **sampling):
    with Model(folder, device, type="keep") as model:
        return "".join(model.generate("Hello", 8, raw=True, seed=3, **sampling))


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0}, {"temperature": 1, "top_k": 5}, {"temperature": 1, "top_k": 0, "top_p": 0.5}],
)
def test_it_generates_what_the_cpu_does(tiny, sampling):
    expected = answer(tiny, "cpu", **sampling)
    assert expected
    assert answer(tiny, "reference", **sampling) == expected


def test_it_scores_choices_as_the_cpu_does(tiny):
    def log_probabilities(device):
        with Model(tiny, device, type="keep") as model:
            return np.log(model.choose("Hello", ["a cat", "a dog", "no"], raw=True, exact=True))

    np.testing.assert_allclose(log_probabilities("reference"), log_probabilities("cpu"), atol=1e-2)


def test_the_command_lists_it_and_runs_it(cli, tiny):
    assert "reference" in cli("devices").stdout.split()
    options = ["--raw", "Hello", "-n", 8, "--temp", 0, "--type", "keep"]
    done = cli("run", tiny, *options, "--device", "reference")
    assert done.returncode == 0, done.stderr
    assert done.stdout == cli("run", tiny, *options, "--device", "cpu").stdout
