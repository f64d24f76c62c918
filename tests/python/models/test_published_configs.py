"""Published configurations, shrunk and given random weights, against transformers.

They are the .json files of ../shared/configs, and of the folder that NIBBLE_CONFIGS names."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import families
import published_configs
from measures import relative_error
from nibble import Error, Model

BOUND = 1e-2
SHARED = Path(__file__).resolve().parents[4] / "shared/configs"
FOLDERS = [SHARED, *map(Path, filter(None, [os.environ.get("NIBBLE_CONFIGS")]))]
PATHS = [path for folder in FOLDERS for path in sorted(folder.glob("*.json"))]
NO_PATHS = [pytest.param(None, marks=pytest.mark.skip(reason="needs ../shared/configs or NIBBLE_CONFIGS"))]

# Every model of these types must run, unless it has one of the settings below.
TYPES = {family for family, _ in families.EVERY_VARIANT.values()}
TYPES |= {
    "mistral3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "gemma3",
    "gemma4",
    "gemma4_unified",
}


def reason_to_refuse(config):
    """The name that the refusal must hold, or None for a model that must run."""
    text, model_class = config.get("text_config", config), config.get("architectures", ["ForCausalLM"])[0]
    if config["model_type"] not in TYPES:
        return config["model_type"]
    if config["model_type"] == "mistral3" and text["model_type"] not in TYPES:
        return text["model_type"]
    if "mamba" in (text.get("layer_types") or []):
        return "mamba"
    if not model_class.endswith(("ForCausalLM", "ForConditionalGeneration", "Qwen3Model", "MistralModel")):
        return model_class
    return "dynamic" if "dynamic" in (text.get("rope_scaling") or {}).values() else None


def worst_error(found, expected):
    return np.max(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.unsanitized
@pytest.mark.parametrize("path", PATHS or NO_PATHS, ids=lambda path: path and path.stem)
def test_it_matches_transformers_or_is_refused_by_name(tmp_path, path):
    config = json.loads(path.read_text())
    config.pop("quantization_config", None)  # the weights here are floats
    if name := reason_to_refuse(config):
        with pytest.raises(Error) as refusal:  # with no weights in the folder
            Model(published_configs.write_config(tmp_path, config), "cpu")
        assert name in str(refusal.value).split("; Nibble runs")[0].replace(str(tmp_path), "")
        return
    model = published_configs.build(config, tmp_path)
    ids = families.clear_ids(model, published_configs.LENGTH)
    runs = [(len(ids), {})]
    rope = model.config.get_text_config().rope_parameters
    if rope.get("rope_type") == "longrope":
        runs = [(rope["original_max_position_embeddings"], {}), (len(ids), {"context": len(ids)})]
    for length, options in runs:
        with Model(tmp_path, "cpu", type="keep", **options) as ours:
            found = ours.logits(ids[:length])
        error = relative_error(found, families.logits_of(model, ids[:length]))
        worst = worst_error(found, families.logits_with_half_cache(model, ids[:length]))
        print(
            f"{length} tokens: relative error {error:.2g}; the worst position, with an f16 cache, {worst:.2g}"
        )
        assert error <= BOUND and worst <= BOUND
