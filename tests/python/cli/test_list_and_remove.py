"""`nibble list` and `nibble remove`."""

import json
import random
import shutil
from pathlib import Path

import pytest
from huggingface_hub import scan_cache_dir
from huggingface_hub.utils import _shared_blobs

import bare_files as bare
from mock_hub import CHECKPOINT, COMMIT, REPOSITORY, WEIGHTS, contents, hub
from running import complaint

__all__ = ["hub"]
LATER = "d1" * 20
GGUFS = {
    "m-Q4_K_M.gguf": WEIGHTS,
    "m-UD-Q4_K_XL.gguf": WEIGHTS[1:],
    "Q8_0/m-Q8_0-00001-of-00002.gguf": WEIGHTS[2:],
    "Q8_0/m-Q8_0-00002-of-00002.gguf": WEIGHTS[3:],
    "other.gguf": WEIGHTS[4:],
}
SELECTORS = ["Q4_K_M", "UD-Q4_K_XL", "Q8_0", "other.gguf"]


def disk_bytes(hub):
    """Of all but the refs, which are a few bytes."""
    files = [path for path in hub.home.rglob("*") if path.is_file() and not path.is_symlink()]
    return sum(path.stat().st_size for path in files if "refs" not in path.parts)


def listed(hub):
    result = json.loads(hub.command("list", "--json").stdout)
    assert result["bytes"] == sum(model["bytes"] for model in result["models"])
    return result["models"]


def names(hub):
    return sorted((model["name"], model["kind"]) for model in listed(hub))


def remove(hub, name):
    result = hub.run(name, "--json", command="remove")
    assert result.returncode == 0 and not hub.requests, result.stderr
    return json.loads(result.stdout)["freed_bytes"]


def quantize(hub, model, kind="q8_0"):
    result = hub.run(model, "a", "a", "b", "--device=cpu", "-t", 1, "--type", kind, command="choose")
    assert result.returncode == 0, result.stderr


@pytest.fixture
def own(tmp_path):
    return bare.write_model(tmp_path / "own", "wide")


def test_an_empty_cache(hub):
    assert listed(hub) == [] and hub.command("list").stdout == ""
    assert "is not in the cache" in hub.error(command="remove") and not hub.home.exists()


def test_what_is_listed(hub, own):
    hub.files, hub.others["owner/gguf"] = contents(own), GGUFS
    hub.others["owner/peft"] = {"adapter_config.json": b"{}", "adapter_model.safetensors": WEIGHTS}
    for selector in SELECTORS:
        hub.get(f"owner/gguf:{selector}", "--lora=owner/peft")
    for model in (REPOSITORY, own):
        quantize(hub, model)
    assert names(hub) == sorted(
        [
            (REPOSITORY, "checkpoint"),
            (REPOSITORY, "quantized"),
            (str(own), "quantized"),
            ("owner/peft", "adapter"),
        ]
        + [(f"owner/gguf:{selector}", "gguf") for selector in SELECTORS]
    )
    models = listed(hub)
    assert sum(model["bytes"] for model in models) == disk_bytes(hub)
    downloads = sum(model["bytes"] for model in models if model["kind"] != "quantized")
    assert downloads == scan_cache_dir(hub.home / "hub").size_on_disk
    for model in models:
        if model["kind"] in ("gguf", "checkpoint"):
            assert hub.get(model["name"], HF_HUB_OFFLINE="1") == Path(model["path"])
    assert " 512.0 kB  gguf        owner/gguf:Q8_0\n" in hub.command("list").stdout


def test_a_model_goes_with_its_quantized_copies(hub, own):
    hub.files, hub.others["owner/model2"] = contents(own), contents(own)
    quantize(hub, "owner/model2")
    before = contents(hub.home)
    quantize(hub, REPOSITORY)
    hub.commit = LATER
    quantize(hub, REPOSITORY, "compact")
    used = disk_bytes(hub)
    assert remove(hub, f"hf.co/{REPOSITORY.upper()}") == used - disk_bytes(hub) + len(COMMIT)
    assert contents(hub.home) == before


def copies_of(hub):
    return {model["path"]: model["name"] for model in listed(hub) if model["kind"] == "quantized"}


def test_a_copy_outlasts_commits_that_leave_the_model_alone(hub, own):
    hub.files = contents(own)
    quantize(hub, REPOSITORY)
    copies = contents(hub.home / "quantized")
    for hub.commit in (LATER, "e2" * 20):
        hub.files["README.md"] = hub.commit.encode()
        quantize(hub, REPOSITORY)
        assert contents(hub.home / "quantized") == copies and list(copies_of(hub).values()) == [REPOSITORY]
    assert hub.get(HF_HUB_OFFLINE="1") == hub.get()


@pytest.mark.parametrize("changed", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_changed_model_loses_its_old_copy_unless_a_tag_keeps_it(hub, own, changed):
    hub.files = contents(own)
    hub.branches["v1"] = "f3" * 20, hub.files | {"config.json": hub.files["config.json"] + b"\n"}
    quantize(hub, f"{REPOSITORY}@v1")
    quantize(hub, REPOSITORY)
    before = copies_of(hub)
    hub.commit, hub.files[changed] = LATER, hub.files.get(changed, b"{}") + b" "
    assert hub.get().name == LATER and list(copies_of(hub).values()) == [f"{REPOSITORY}@v1"]
    quantize(hub, f"{REPOSITORY}@{COMMIT}")
    hub.get()
    assert set(copies_of(hub)) == set(before)


def test_a_checkpoint_that_lacks_shards_is_unfinished(hub):
    index = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    hub.files = {"config.json": b"{}", "model.safetensors.index.json": json.dumps(index).encode()}
    hub.files |= {"1.safetensors": WEIGHTS, "2.safetensors": WEIGHTS[1:]}
    hub.storage_refusals = [None, (403, {})]
    hub.error()
    (model,) = listed(hub)
    assert model["kind"] == "unfinished" and remove(hub, model["path"]) > len(WEIGHTS)


def test_a_tag_removes_only_its_files(hub):
    hub.files = GGUFS | {"twin.gguf": GGUFS["other.gguf"]}
    for hub.commit in (COMMIT, LATER):
        for selector in [*SELECTORS, "twin.gguf"]:
            hub.get(f"{REPOSITORY}:{selector}")
    assert "no file tagged Q6_K" in hub.error(f"{REPOSITORY}:Q6_K", command="remove")
    assert remove(hub, f"{REPOSITORY}:q8_0") == 2 * len(WEIGHTS) - 5
    assert remove(hub, f"{REPOSITORY}:other.gguf") == 0
    assert remove(hub, hub.get(f"{REPOSITORY}:Q4_K_M")) == 0  # the older commit still has it
    assert remove(hub, f"{REPOSITORY}@{COMMIT}:Q4_K_M") == len(WEIGHTS)
    assert names(hub) == [(f"{REPOSITORY}:UD-Q4_K_XL", "gguf"), (f"{REPOSITORY}:twin.gguf", "gguf")]
    assert hub.with_library("twin.gguf", local_files_only=True).read_bytes() == GGUFS["other.gguf"]
    assert not scan_cache_dir(hub.home / "hub").warnings
    assert hub.command("remove", *(name for name, _ in names(hub))).stdout.count("freed 256.0 kB\n") == 2
    assert not contents(hub.home)


def test_a_tag_leaves_other_branches_alone(hub):
    hub.files, hub.branches["v1"] = GGUFS, (LATER, {"m-Q4_K_M.gguf": WEIGHTS[9:]})
    kept = hub.get(f"{REPOSITORY}@v1:Q4_K_M")
    hub.get(f"{REPOSITORY}:Q4_K_M")
    assert remove(hub, f"{REPOSITORY}:Q4_K_M") == len(WEIGHTS) and kept.read_bytes() == WEIGHTS[9:]


def test_ollamas_latest_removes_only_the_usual_choice(hub):
    hub.files, hub.others["owner/checkpoint"] = GGUFS, CHECKPOINT
    for name in (f"{REPOSITORY}:latest", f"{REPOSITORY}:Q8_0", "owner/checkpoint:latest"):
        hub.get(name)
    assert remove(hub, f"hf.co/{REPOSITORY}:latest") == len(WEIGHTS) and remove(
        hub, "owner/checkpoint:latest"
    )
    assert names(hub) == [(f"{REPOSITORY}:Q8_0", "gguf")]


def test_a_revision_removes_only_what_it_alone_has(hub):
    hub.branches = {
        "v1": (LATER, CHECKPOINT | {"model.safetensors": WEIGHTS[1:]}),
        "v2": (COMMIT, CHECKPOINT),
    }
    for revision in ("main", "v1", "v2"):
        hub.get(f"{REPOSITORY}@{revision}")
    assert names(hub) == [(REPOSITORY, "checkpoint"), (f"{REPOSITORY}@v1", "checkpoint")]
    assert remove(hub, f"{REPOSITORY}@v1") == len(WEIGHTS[1:]) + len(LATER)
    assert remove(hub, f"{REPOSITORY}@v2") == len(COMMIT)
    assert (
        contents(hub.get(HF_HUB_OFFLINE="1")) == CHECKPOINT and not scan_cache_dir(hub.home / "hub").warnings
    )
    assert "not in the cache" in hub.error(f"{REPOSITORY}@v1", command="remove")


def test_any_order_of_removals_leaves_the_rest_whole(hub):
    draw = random.Random(1)
    hub.files, hub.branches["v1"] = GGUFS, (LATER, GGUFS | {"m-Q4_K_M.gguf": WEIGHTS[9:]})
    wanted = [f"{REPOSITORY}@{revision}:{selector}" for revision in ("main", "v1") for selector in SELECTORS]
    paths = {name: hub.get(name) for name in wanted}
    expected = {name: path.read_bytes() for name, path in paths.items()}
    for name in draw.sample(wanted, len(wanted)):
        remove(hub, name)
        del expected[name]
        assert {name: path.read_bytes() for name, path in paths.items() if path.exists()} == expected
        assert sum(model["bytes"] for model in listed(hub) if model["kind"] == "gguf") == disk_bytes(hub)
    assert not contents(hub.home)


def test_a_users_own_model_loses_only_its_copies(hub, own):
    before = contents(own)
    assert "nothing was deleted" in complaint(hub.command("remove", own))
    for kind in ("q8_0", "compact"):
        quantize(hub, own, kind)
    assert remove(hub, f"{own}/") > 0 and listed(hub) == [] and contents(own) == before
    for path in (own / "model.safetensors", own.parent, hub.home, hub.home / "quantized"):
        quantize(hub, own)
        assert "nothing was deleted" in complaint(hub.command("remove", path)) and contents(own) == before


def test_a_copy_whose_checkpoint_is_gone(hub, own):
    quantize(hub, own)
    shutil.rmtree(own)
    (model,) = listed(hub)
    assert (model["name"], model["source_gone"]) == (str(own), True) and "gone" in hub.command("list").stdout
    assert remove(hub, own) == model["bytes"] and not contents(hub.home)


def test_a_copy_that_does_not_name_its_source(hub, own):
    """As version 0.1 wrote them."""
    hub.files = contents(own)
    for model in (REPOSITORY, own):
        quantize(hub, model)
    for copy in (hub.home / "quantized").iterdir():
        copy.write_bytes(
            copy.read_bytes().replace(b"\r\0\0\0\0\0\0\0nibble.source", b"\r\0\0\0\0\0\0\0nibble.unused")
        )
    copies = {model["name"]: model["path"] for model in listed(hub) if model["kind"] == "quantized"}
    assert copies.pop(REPOSITORY) and list(copies) == list(copies.values())
    remove(hub, REPOSITORY)
    assert names(hub) == [(*copies, "quantized")]
    assert remove(hub, own) and not contents(hub.home)


def test_an_unfinished_download(hub):
    hub.files = GGUFS
    kept = hub.get(f"{REPOSITORY}:Q4_K_M")
    hub.cuts, hub.storage_refusals = [1000], [None, (403, {})]
    hub.error(f"{REPOSITORY}:other.gguf")
    (part,) = hub.unfinished()
    assert f"1.0 kB  unfinished  {part}\n" in hub.command("list").stdout
    assert "nothing was deleted" in complaint(hub.command("remove", kept.resolve()))
    assert remove(hub, part) == 1000 and kept.read_bytes() == WEIGHTS


def test_nothing_outside_the_caches_is_deleted(hub, own, tmp_path):
    hub.files = GGUFS
    snapshot = hub.get(f"{REPOSITORY}:Q4_K_M").parent
    outside = bare.write_files(tmp_path / "outside", {"a.gguf": b"mine"})
    (snapshot / "a.gguf").symlink_to(outside / "a.gguf")
    (snapshot / "folder").symlink_to(outside)
    (hub.home / "quantized").mkdir()
    assert hub.command("quantize", own, hub.home / "quantized/0123456789abcdef.gguf").returncode == 0
    assert "nothing was deleted" in complaint(
        hub.command("remove", hub.home / "quantized/0123456789abcdef.gguf")
    )
    assert remove(hub, f"{REPOSITORY}:a.gguf") == 0

    moved = snapshot.parents[1].rename(tmp_path / "moved")
    snapshot.parents[1].symlink_to(moved)
    assert "outside the cache" in hub.error(f"{REPOSITORY}:Q4_K_M", command="remove")
    assert remove(hub, REPOSITORY) == 0 and WEIGHTS in contents(moved).values()
    moved.rename(snapshot.parents[1])
    remove(hub, REPOSITORY)
    assert contents(outside) == {"a.gguf": b"mine"} and list(contents(hub.home)) == [
        "quantized/0123456789abcdef.gguf"
    ]


def test_a_blob_that_huggingface_hub_shares_goes_with_its_last_user(hub):
    hub.files = hub.others["owner/fork"] = {"a.gguf": WEIGHTS}
    paths = [hub.get(name) for name in (REPOSITORY, "owner/fork")]
    for path in paths:
        place = {"blob_path": str(path.resolve()), "cache_dir": hub.home / "hub"}
        assert _shared_blobs.publish_blob_to_shared_store(
            xet_hash="ab" * 32, expected_size=len(WEIGHTS), **place
        )
    assert paths[0].resolve() == paths[1].resolve() and hub.get() == paths[0] and not hub.downloads()
    assert remove(hub, REPOSITORY) < 1000 and paths[1].read_bytes() == WEIGHTS
    assert remove(hub, "owner/fork:a.gguf") > len(WEIGHTS) and disk_bytes(hub) < 10
