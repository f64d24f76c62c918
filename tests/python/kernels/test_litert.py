"""The tables of LiteRT files, against LiteRT's interpreter."""

import copy
import gc
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from litert_files import (
    BLOCK_SCALES,
    RANDOM,
    ROW_SCALES,
    VALUES,
    Graph,
    T,
    affine,
    bundle,
    has_offset_buffers,
    interpret,
    pack,
    quantize,
    schema,
    small_model,
)
from litert_files import shared_offsets as write_shared_offsets
from nibble import Error, litert

ROOT = Path(__file__).resolve().parents[3]
IDS = [0, 5, 3, 3, 1]
BY_ROW = np.float32(VALUES) * ROW_SCALES[:, None]
BY_BLOCK = np.float32(VALUES) * np.repeat(BLOCK_SCALES, 4, 1)


def rows(path, name="table", ids=IDS):
    return litert.File(path)[name].gather(ids, dtype=np.float32)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """Files from the quantizer, which stores large ones with offset buffers."""
    folder = tmp_path_factory.mktemp("quantized")
    return {
        (granularity, count): quantize(
            folder / f"{granularity}{count}.tflite",
            RANDOM.normal(size=(count, 256)).astype(np.float32),
            granularity,
        )
        for granularity in ("TENSORWISE", "CHANNELWISE", "BLOCKWISE_32", "BLOCKWISE_128")
        for count in (6, 2500)
    }


def test_rows_equal_the_interpreters(quantized, device):
    assert {has_offset_buffers(path) for path in quantized.values()} == {False, True}
    for (granularity, count), path in quantized.items():
        ids = [0, count - 1, *RANDOM.integers(0, count, 3)]
        expected, table = interpret(path, ids), litert.File(path)["table"]
        blocks = {"TENSORWISE": 0, "CHANNELWISE": 1, "BLOCKWISE_32": 8, "BLOCKWISE_128": 2}[granularity]
        assert (table.rows, table.width) == (count, 256)
        assert table.scales.shape == ((count, blocks) if blocks else (1,))
        assert np.array_equal(table.gather(ids, device=device, dtype=np.float32), expected)
        part = table.to_device(device).gather(ids, (33, 70))
        assert np.array_equal(part, expected[:, 33:103].astype(np.float16))


def test_bundles(quantized, tmp_path):
    models = {"embedder": quantized["CHANNELWISE", 2500], "per_layer_embedder": quantized["BLOCKWISE_32", 6]}
    path = bundle(tmp_path / "model.litertlm", **models)
    assert list(litert.File(path)) == [f"tf_lite_{kind}/table" for kind in models]
    for kind, model in models.items():
        assert np.array_equal(rows(path, f"tf_lite_{kind}/table"), interpret(model, IDS))


def test_later_dimensions_make_one_row(tmp_path):
    graph = Graph()
    graph.look_up(graph.int4("table", VALUES.reshape(6, 2, 4), affine(ROW_SCALES, [0] * 6)))
    path = graph.save(tmp_path / "model.task")
    assert np.array_equal(rows(path), interpret(path, IDS))


def mediapipe(graph, values, zero_point=None):
    graph.int4("table", values)
    graph.constant("table_quantized_scale", ROW_SCALES)
    if zero_point is not None:
        graph.constant("table_quantized_zp", np.array(zero_point, np.int32))


@pytest.mark.parametrize(
    "add, expected",
    [
        (lambda g: g.int4("table", VALUES, g.blocks(np.float32(BLOCK_SCALES), 4)), BY_BLOCK),
        (lambda g: g.int4("table", VALUES, g.blocks(BLOCK_SCALES, 0, shape=[1, 4])), BY_BLOCK),
        (lambda g: g.int4("table", VALUES, g.blocks(BLOCK_SCALES, 4, np.zeros(12, np.int32))), BY_BLOCK),
        (lambda g: g.int4("table", VALUES + 8, affine(ROW_SCALES, [8] * 6), T.UINT4), BY_ROW),
        (lambda g: g.int4("table", VALUES[:1, :7], affine(ROW_SCALES[:1])), BY_ROW[:1, :7]),
        (lambda g: mediapipe(g, VALUES), BY_ROW),
        (lambda g: mediapipe(g, VALUES + 8, 8), BY_ROW),
    ],
)
def test_layouts_beyond_the_interpreters_lookup(tmp_path, add, expected):
    graph = Graph()
    add(graph)
    assert np.array_equal(rows(graph.save(tmp_path / "a.tflite"), ids=range(len(expected))), expected)


def custom():
    kind = schema.QuantizationDetails.CustomQuantization
    return schema.QuantizationParametersT(scale=[1], detailsType=kind, details=schema.CustomQuantizationT())


@pytest.mark.parametrize(
    "add, reason",
    [
        (lambda g: g.int4("table", VALUES, affine(ROW_SCALES, [0, 0, 0, 0, 0, 256])), "not all 0"),
        (lambda g: g.int4("table", VALUES, affine([1], [8])), "not all 0"),
        (lambda g: g.int4("table", VALUES, g.blocks(BLOCK_SCALES, 4, np.eye(6, 2, 0, np.int8))), "not all 0"),
        (lambda g: g.int4("table", VALUES, affine([1]), T.UINT4), "not all 8"),
        (lambda g: mediapipe(g, VALUES, 7), "not all 8"),
        (lambda g: g.int4("table", VALUES[:, :6], affine(ROW_SCALES, dimension=1)), "along columns"),
        (lambda g: g.tensor("table", T.INT2, [6, 16], pack(VALUES), quantization=affine([1])), "INT2"),
        (lambda g: g.int4("table", VALUES[:, :7], affine([1])), "width is odd"),
        (lambda g: g.tensor("table", T.INT4, [6, 8], externalBuffer=1), "external buffer"),
        (lambda g: g.int4("table", VALUES, affine([1]), sparsity=schema.SparsityParametersT()), "sparse"),
        (lambda g: g.int4("table", VALUES[0], affine([1])), "two dimensions"),
        (lambda g: g.tensor("table", T.INT4, [7, 8], pack(VALUES)), "buffer does not match"),
        (lambda g: g.int4("table", VALUES), "no scales"),
        (lambda g: g.int4("table", VALUES, affine(ROW_SCALES[:5])), "scales do not match"),
        (lambda g: g.int4("table", VALUES, g.blocks(np.ones((3, 8), np.float16), 2)), "scales do not match"),
        (lambda g: g.int4("table", VALUES, g.blocks(BLOCK_SCALES, 5)), "whole blocks"),
        (lambda g: g.int4("table", VALUES, g.blocks(BLOCK_SCALES, 0)), "whole blocks"),
        (lambda g: g.int4("table", VALUES, g.blocks(BLOCK_SCALES, 4, shape=[2, 2])), "several axes"),
        (lambda g: g.int4("table", VALUES, g.blocks(np.int8(BLOCK_SCALES), 4)), "neither FLOAT32"),
        (lambda g: g.int4("table", VALUES, custom()), "custom"),
    ],
)
def test_a_refusal_is_for_one_table(tmp_path, add, reason):
    graph = Graph()
    add(graph)
    graph.int4("good", VALUES, affine(ROW_SCALES))
    path = graph.save(tmp_path / "a.tflite")
    assert litert.File(path).names == ("good", "table")
    with pytest.raises(Error, match=f'table "table" cannot be gathered: .*{reason}'):
        rows(path)
    assert np.array_equal(rows(path, "good"), BY_ROW[IDS])


def test_every_table_has_a_name_of_its_own(tmp_path):
    graph = Graph()
    graph.int4("a", VALUES, affine(ROW_SCALES))
    graph.model.subgraphs += [copy.deepcopy(graph.graph), copy.deepcopy(graph.graph)]
    graph.model.subgraphs[2].tensors[1].quantization = affine(2 * ROW_SCALES)
    graph.int4("a#2", VALUES, affine(4 * ROW_SCALES))
    graph.int4(b"\xff", VALUES, affine(8 * ROW_SCALES))
    path = graph.save(tmp_path / "a.tflite")
    names = litert.File(path).names
    assert names == ("a", "a#2", "a#2#1", "\udcff")
    for power, name in enumerate(names):
        assert np.array_equal(rows(path, name), BY_ROW[IDS] * 2**power)


def test_views_are_the_mapping_and_keep_it(quantized, tmp_path):
    path = tmp_path / "mapped.tflite"
    path.write_bytes(quantized["BLOCKWISE_32", 2500].read_bytes())

    def is_mapped(address):
        lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
        return any(start <= address < end for start, end in spans)

    with litert.File(path) as file:
        table = file["table"]
        with pytest.raises(Error, match="no INT4 table named 'other'"):
            file["other"]
    with pytest.raises(Error, match="closed"):
        file["table"]
    assert is_mapped(table.data.ctypes.data) and is_mapped(table.scales.ctypes.data)
    assert not table.data.flags.writeable and not table.scales.flags.writeable
    assert np.array_equal(
        table.gather(IDS, dtype=np.float32), interpret(quantized["BLOCKWISE_32", 2500], IDS)
    )
    row, address = table.data[7], table.data.ctypes.data
    del file, table
    gc.collect()
    assert is_mapped(address)
    del row
    assert not is_mapped(address)


def test_inspect(cli, tmp_path):
    model = small_model(tmp_path / "a.tflite")
    facts = [
        *[(kind, -5, kind) for kind in ("INT8", "INT16", "INT32", "INT64")],
        *[(kind, 200, kind) for kind in ("UINT8", "UINT16", "UINT32", "UINT64")],
        *[("f", 0.5, "FLOAT32"), ("d", 0.1, "DOUBLE"), ("b", True, "BOOL"), ("s", "é\x1b", "STRING")],
    ]
    path = bundle(tmp_path / "a.litertlm", facts, embedder=model)
    shown = json.loads(cli("inspect", path, "--json").stdout)
    assert {key: shown["metadata"][key] for key, *_ in facts} == {key: value for key, value, _ in facts}
    assert shown["metadata"]["section1/model_type"] == "tf_lite_embedder"
    assert [section["type"] for section in shown["sections"]] == ["GenericBinaryData", "TFLiteModel"]
    section = shown["sections"][1]
    assert path.read_bytes()[section["offset"] :][: section["bytes"]] == model.read_bytes()
    assert (shown["format"], shown["parameters"], shown["bytes"]) == ("litertlm", 3 * 48 + 24, 3 * 24 + 36)
    assert [tensor["supported"] for tensor in shown["tensors"]] == [False, False, True, False, True]
    assert shown["tensors"][2] == {
        "name": "tf_lite_embedder/by_block",
        "type": "INT4",
        "shape": [6, 8],
        "bytes": 24,
        "supported": True,
        "section": 1,
        "subgraph": 0,
        "quantization": {
            "per": "block",
            "block": 4,
            "scale_type": "FLOAT16",
            "scales": 12,
            "offset_binary": False,
        },
    }
    text = cli("inspect", path).stdout
    assert "\x1b" not in text and re.search(r"section1 +TFLiteModel", text)
    assert re.search(r"by_block +INT4 +\[6, 8\] +24 bytes  FLOAT16 scale per block of 4\n", text)
    assert re.search(r"by_column .*no gather: its scales run along columns", text)
    assert "tflite: 5 tensors" in cli("inspect", model).stdout


def test_type_names_are_the_schemas(cli, tmp_path):
    types = {name: number for name, number in vars(T).items() if name.isupper()}
    graph = Graph()
    for name, number in types.items():
        graph.tensor(name, number, [1], np.zeros(16, np.uint8))
    shown = json.loads(cli("inspect", graph.save(tmp_path / "a.tflite"), "--json").stdout)["tensors"]
    known = [tensor for tensor in shown if tensor["type"] != "unknown"]
    assert len(known) >= 23 and all(tensor["type"] == tensor["name"] for tensor in known)


def test_other_uses_and_other_files_are_explained(cli, tmp_path):
    model = small_model(tmp_path / "a.tflite")
    for path in (model, bundle(tmp_path / "a.litertlm", embedder=model)):
        done = cli("run", path, "hi")
        assert done.returncode == 1 and "reads its INT4 tables, and does not run LiteRT graphs" in done.stderr
    task = tmp_path / "a.task"
    with zipfile.ZipFile(task, "w") as archive:
        archive.write(model, "TF_LITE_EMBEDDER")
    zipped = task.read_bytes()
    for padding in (0, 2, 4):
        task.write_bytes(bytes(padding) + zipped)
        with pytest.raises(Error, match=r"not a LiteRT file: it is a ZIP archive.*unzip"):
            litert.File(task)
        assert "MediaPipe .task bundle" in cli("inspect", task).stderr
    with pytest.raises(Error, match="cannot open"):
        litert.File(tmp_path / "absent.tflite")


def test_damage_is_named(quantized, tmp_path):
    path = tmp_path / "damaged"
    whole = bundle(tmp_path / "a.litertlm", embedder=small_model(tmp_path / "a.tflite")).read_bytes()
    for content, message in [
        (
            quantized["CHANNELWISE", 2500].read_bytes()[:-100],
            'tensor 1 "table": the file is damaged or cut short',
        ),
        (whole[:-1], "section 1: the file is damaged or cut short"),
        (whole[:8] + b"\2" + whole[9:], "version 2"),
        (whole[:24] + b"\xff" * 8 + whole[32:], "damaged or cut short"),
        (whole.replace(b"TFL3", b"TFL4"), "section 1: it is not the .tflite model"),
    ]:
        path.write_bytes(content)
        with pytest.raises(Error, match=f"damaged: .*{message}"):
            litert.File(path)


def test_cut_and_changed_copies(build_dir, tmp_path):
    model = small_model(tmp_path / "a.tflite")
    for path in (model, bundle(tmp_path / "a.litertlm", [("n", 1, "INT32")], embedder=model)):
        command = [build_dir / "tests/probe_litert", path, "20000"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
        assert done.returncode == 0, done.stderr
        cut, changed, gathered = map(int, done.stdout.split())
        assert cut == 0
        assert 2000 < changed < 18000 and gathered > changed


@pytest.mark.parametrize(
    "sharing",
    [
        {"subgraphs": 20000, "tensors": 20000},
        {"subgraphs": 1, "tensors": 5000, "name": "n" * 200000},
        {"subgraphs": 1, "tensors": 5000, "zero_points": 50000},
    ],
)
def test_shared_offsets_do_not_blow_up(tmp_path, sharing):
    assert litert.File(write_shared_offsets(tmp_path / "few.tflite", 10, 10)).names == ("t",)
    with pytest.raises(Error, match="shared offsets"):
        litert.File(write_shared_offsets(tmp_path / "many.tflite", **sharing))


@pytest.mark.unsanitized
def test_the_manuals_examples(quantized, build_dir, tmp_path):
    examples = dict(re.findall(r"```(c|python)\n(.*?)```", (ROOT / "docs/litert.md").read_text(), re.DOTALL))
    model = quantized["BLOCKWISE_32", 2500]
    bundle(tmp_path / "model.litertlm", embedder=model)
    (tmp_path / "tables.c").write_text(examples["c"])
    link = [f"-L{build_dir}", f"-Wl,-rpath,{build_dir}", "-lnibble"]
    subprocess.run(
        ["cc", "-Wall", "-Werror", f"-I{ROOT}/include", "tables.c", *link], cwd=tmp_path, check=True
    )
    for command in (["./a.out"], [sys.executable, "-c", examples["python"]]):
        environment = {"PYTHONPATH": str(build_dir / "python")}
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        name, numbers = printed.split(":")
        assert name == "tf_lite_embedder/table"
        values = np.float32(numbers.strip(" []\n").split())
        assert np.allclose(values, interpret(model, IDS)[1, :2], rtol=1e-5, atol=0)
