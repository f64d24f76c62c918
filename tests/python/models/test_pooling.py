"""Embedding by the files of sentence-transformers, against that library."""

import json

import gguf
import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import families
import llamas
from nibble import Error, Model
from retrieval_models import embedding_tokenizer, pools, qwen_tokenizer, write_gguf

TEXTS = ["yes, very good", "Nothing to do with it " * 3, " é\n"]
LAST = {"word_embedding_dimension": 78, "pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}


def modules(*names):
    return [
        {
            "idx": i,
            "name": str(i),
            "path": f"{i}_{name}" * (i > 0),
            "type": f"sentence_transformers.models.{name}",
        }
        for i, name in enumerate(["Transformer", "Pooling", *names])
    ]


@pytest.fixture
def save(sample, tmp_path):
    """A folder as Qwen3-Embedding's is, with some of its files changed."""

    def write(files=None, tokenizer=None):
        folder = llamas.save(
            tmp_path / "model", sample("qwen3").model.model, tokenizer or embedding_tokenizer()
        )
        usual = {
            "modules.json": modules("Normalize"),
            "1_Pooling/config.json": LAST,
            "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<s>"},
        }
        for name, settings in (usual | (files or {})).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(settings))
        return folder

    return write


def reference(folder, texts=TEXTS):
    return SentenceTransformer(str(folder), device="cpu", local_files_only=True).encode(texts, batch_size=1)


def embed(path, texts=TEXTS, truncate=False, **options):
    with Model(path, "cpu", 1, **options) as model:
        return model.embed(texts, truncate=truncate)


PROMPTS = {"prompts": {"query": "<|im_start|>Find: ", "document": ""}}
HONOURED = {
    "usual": {"config_sentence_transformers.json": PROMPTS | {"default_prompt_name": None}},
    "no Normalize": {"modules.json": modules()},
    "a default prompt": {
        "config_sentence_transformers.json": PROMPTS | {"default_prompt_name": "query"},
        "1_Pooling/config.json": {
            "embedding_dimension": 78,
            "pooling_mode": "lasttoken",
            "include_prompt": False,
        },
    },
    "no end token": {},
}


@pytest.mark.parametrize("case", HONOURED)
def test_vectors_are_those_of_sentence_transformers(cli, save, tmp_path, case):
    folder = save(HONOURED[case], qwen_tokenizer() if case == "no end token" else None)
    expected, file = reference(folder), tmp_path / "model.gguf"
    size = np.linalg.norm(expected, axis=1).max()
    assert cli("quantize", folder, file, "--type", "f16", "-t", 1).returncode == 0
    for found in (embed(folder), embed(file)):
        np.testing.assert_allclose(found, expected, atol=0.001 * size)
    np.testing.assert_allclose(embed(folder, type="q8_0"), expected, atol=0.02 * size)


def test_a_folder_as_the_library_saves_it(save, tmp_path):
    SentenceTransformer(str(save()), device="cpu", local_files_only=True).save(
        str(tmp_path / "saved"), create_model_card=False
    )
    np.testing.assert_allclose(embed(tmp_path / "saved"), reference(tmp_path / "saved"), atol=0.001)


def test_a_text_past_max_seq_length_fails_or_is_cut(save):
    folder, texts = (
        save({"sentence_bert_config.json": {"max_seq_length": 9, "do_lower_case": False}}),
        ["1" * 20],
    )
    with pytest.raises(Error, match="max_seq_length of 9"):
        embed(folder, texts)
    with pytest.warns(RuntimeWarning, match="cut"):
        found = embed(folder, texts, truncate=True)
    np.testing.assert_allclose(found, reference(folder, texts), atol=0.001)


@pytest.mark.parametrize(
    ("named", "file", "settings"),
    [
        ("mean", "1_Pooling/config.json", {"word_embedding_dimension": 78}),
        ("cls", "1_Pooling/config.json", {"pooling_mode_cls_token": True}),
        ("weightedmean", "1_Pooling/config.json", {"pooling_mode": "weightedmean"}),
        ("more than one", "1_Pooling/config.json", LAST | {"pooling_mode_mean_tokens": True}),
        ("Dense", "modules.json", modules("Dense", "Normalize")),
        ("no Pooling", "modules.json", modules()[:1]),
        ("do_lower_case", "sentence_bert_config.json", {"do_lower_case": True}),
        ("config_args", "sentence_bert_config.json", {"config_args": {"is_causal": False}}),
        ("chat template", "sentence_bert_config.json", {"modality_config": {"message": {}}}),
        ("truncate_dim", "config_sentence_transformers.json", {"truncate_dim": 8}),
        ("model_type", "config_sentence_transformers.json", {"model_type": "CrossEncoder"}),
        ("default_prompt_name", "config_sentence_transformers.json", {"default_prompt_name": "absent"}),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(save, named, file, settings):
    with Model(save({file: settings}), "cpu", 1) as model, pytest.raises(Error, match=named):
        model.embed(TEXTS)


def test_an_edited_pooling_reaches_a_cached_model(save):
    folder = save()
    embed(folder, type="compact")
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    with pytest.raises(Error, match="mean"):
        embed(folder, type="compact")


def test_a_model_without_a_pooling_needs_one_chosen(save, tiny):
    folder = save()
    expected = reference(folder)
    (folder / "modules.json").unlink()
    (folder / "1_Pooling/config.json").unlink()
    for path in (folder, tiny):
        with pytest.raises(Error, match="give no pooling"):
            embed(path)
    np.testing.assert_allclose(embed(folder, pooling="last"), expected, atol=0.001)
    for name in ("mean", "cls", "first"):
        with pytest.raises(Error, match=name):
            Model(folder, "cpu", pooling=name)


def test_a_tied_embedding_model_still_gives_logits(save):
    with Model(families.edit_config(save(), tie_word_embeddings=True), "cpu", 1) as model:
        assert model.logits([5]).shape == (1, families.VOCABULARY)


@pytest.mark.parametrize("adds", [True, False])
def test_a_gguf_file_says_whether_a_text_ends_with_a_token(save, sample, tmp_path, adds):
    def change(tensors, writer):
        pools(gguf.PoolingType.LAST)(tensors, writer)
        writer.add_add_eos_token(adds)
        writer.add_eos_token_id(qwen_tokenizer().token_to_id("<|endoftext|>"))

    expected = reference(save(tokenizer=None if adds else qwen_tokenizer()))
    found = embed(write_gguf(tmp_path / "model.gguf", sample("qwen3"), change))
    np.testing.assert_allclose(found, expected, atol=0.001)
