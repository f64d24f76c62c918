"""Tokenizers and GGUF files for tiny embedding and reranking models."""

import gguf
from tokenizers import processors

import families
import llamas
import model_files


def qwen_tokenizer():
    tokenizer = llamas.small_tokenizer(added=["<think>", "</think>"])
    tokenizer.add_special_tokens(["<|im_start|>", "<|endoftext|>"])
    return tokenizer


def write_gguf(path, sample, change=lambda tensors, writer: None):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    tensors = {names.get_name(name, try_suffixes=(".weight",)): v for name, v in families.gguf_parts(sample)}

    def describe(writer):
        families.add_keys(writer, "qwen3", sample.settings, sample.model.config.rope_parameters)
        llamas.add_tokenizer(writer, qwen_tokenizer(), families.VOCABULARY, "gpt-2")
        change(tensors, writer)

    return model_files.write_gguf(path, tensors, describe, arch="qwen3")


def embedding_tokenizer():
    tokenizer, end = qwen_tokenizer(), "<|endoftext|>"
    closing = processors.TemplateProcessing(
        single=f"$A {end}", special_tokens=[(end, tokenizer.token_to_id(end))]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), closing])
    return tokenizer


def pools(kind):
    def change(tensors, writer):
        del tensors["output.weight"]
        writer.add_pooling_type(kind)

    return change
