"""Writes each target's seeds and dictionary into the fuzzers' build folder. support.h gives their form."""

import json
import random
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

import bare_files as bare
import litert_files as litert
import templates
from random_schemas import random_schema

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(sys.argv[1])
WORK = BUILD / "work"
WEIGHTS = b"\x31\x2c\x25\xac\x2f\x29"  # small numbers of every float type
NEGATIVE = bytes(byte | 0x80 for byte in WEIGHTS)  # as a delta net's decay rates must be
TEXT = "ab a<|im_end|>  b\n\n12 é▁e\u0301 Yes<0x0A>\0 🙂"


def packed(files, preamble=WEIGHTS):
    pieces = (f"\n@@{name}\n".encode() + bare.as_bytes(content) for name, content in files.items())
    return bare.as_bytes(preamble) + b"".join(pieces)


def quantized(model, kind):
    path = WORK / f"{model}-{kind}.gguf"
    subprocess.run([BUILD / "quantize", bare.write_model(WORK / model, model), path, kind], check=True)
    return path.read_bytes(), gguf.GGUFReader(path)


def ollamas_qwen3_5():
    """With a layer for multi-token prediction."""
    _, reader = quantized("qwen3_5", "f16")
    keys = {key: field.contents() for key, field in reader.fields.items() if key.startswith(("qwen", "gen"))}
    own = {"block_count": 3, "nextn_predict_layers": 1, "ssm.v_head_reordered": 1}
    own |= {"attention.head_count_kv": [0, 1, 1], "rope.dimension_sections": [1, 0, 0]}
    keys |= {f"qwen35.{key}": value for key, value in own.items()}
    tensors = [(each.name.removesuffix(".bias"), each.shape, each.tensor_type, 0) for each in reader.tensors]
    skipped = [("blk.2.attn_norm.weight", [32], 0, 0), ("mtp.norm.weight", [32], 0, 0)]
    return packed({"+model.gguf": bare.gguf_header(keys, tensors + skipped)}, NEGATIVE)


def gguf_seeds():
    for model in bare.MODELS:
        for kind in ("compact", "q4_k_m" if model == "wide" else "f16"):
            data, reader = quantized(model, kind)
            yield packed(
                {"+model.gguf": data[: reader.data_offset]}, NEGATIVE if "qwen3_5" in model else WEIGHTS
            )
    data, reader = quantized("llama", "q8_0")
    yield packed({"model.gguf": data})
    keys = {
        name: field.contents() for name, field in reader.fields.items() if name.startswith(("llama", "gen"))
    }
    tensors = [(each.name, each.shape, each.tensor_type, 0) for each in reader.tensors]
    head = {"llama.pooling_type": 4, "llama.classifier.output_labels": ["yes", "no"]}
    yield packed(
        {"+model.gguf": bare.gguf_header(keys | head, [*tensors, ("cls.output.weight", [32, 2], 1, 0)])}
    )
    split = {"split.count": 2, "split.tensors.count": len(tensors)}
    first, second = (
        bare.gguf_header(keys | split, tensors[:5]),
        bare.gguf_header(split | {"split.no": 1}, tensors[5:]),
    )
    yield packed({"+model-00001-of-00002.gguf": first, "+model-00002-of-00002.gguf": second})
    ollamas = {
        "general.architecture": "gptoss",
        "gptoss.vision.block_count": 1,
        "tokenizer.ggml.tokens": ["<|channel|>"],
    }
    fused = [
        ("blk.0.attn_sinks", [2], 0, 0),
        ("blk.0.ffn_gate_up_exps.weight", [32, 4, 2], 4, 0),
        ("blk.0.ffn_gate_up_exps.bias", [4, 2], 30, 0),
        ("v.a", [2], 99, 0),
    ]
    yield packed({"+model.gguf": bare.gguf_header(ollamas, fused)})
    yield ollamas_qwen3_5()


def safetensors_seeds():
    for model in bare.MODELS:
        config = bare.config_of(model)
        yield packed({"config.json": config, "+model.safetensors": bare.tensors_of(config)})
    for model, changes in (
        ("gemma3", {"rope_scaling": {"rope_type": "linear", "factor": 2}, "final_logit_softcapping": None}),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 16}, "2": {"head_dim": 16}}}),
    ):
        config = bare.config_of(model, **changes)
        tensors = {f"language_model.{name}": entry for name, entry in bare.tensors_of(config).items()}
        yield packed(
            {"config.json": {"model_type": model, "text_config": config}, "+model.safetensors": tensors}
        )
    config = bare.config_of("llama", architectures=["LlamaForCausalLM"])
    *most, last = bare.tensors_of(config).items()
    index = {"weight_map": {most[0][0]: "b.safetensors", last[0]: "a.safetensors"}}
    shards = {"a.safetensors": bare.safetensors(dict([last])), "+b.safetensors": dict(most)}
    yield packed({"config.json": config, "model.safetensors.index.json": index} | shards)
    rotation = {"rope_type": "longrope", "short_factor": [1, 2], "long_factor": [3, 4]}
    config = bare.config_of("llama", model_type="phi3", partial_rotary_factor=0.5, rope_scaling=rotation)
    tensors = {
        name: entry
        for name, entry in bare.tensors_of(config).items()
        if not re.search(r"([qkv]|gate|up)_proj", name)
    }
    for name, rows in (("self_attn.qkv_proj", 32), ("mlp.gate_up_proj", 64)):
        tensors[f"model.layers.0.{name}.weight"] = {"dtype": "F16", "shape": [rows, 32]}
    lengths = {"original_max_position_embeddings": 8, "max_position_embeddings": 64}
    yield packed({"config.json": config | lengths, "+model.safetensors": tensors})
    notes = {"__metadata__": {"format": "pt"}, "t": {"dtype": "F4", "shape": [2, 1], "data_offsets": [0, 1]}}
    yield packed({"+a.safetensors": notes})
    yield from quantized_seeds()


def quantized_parts(method, rows, columns):
    """The tensors of a module with 4 bits and groups of 32, or with FP8."""
    groups, words = -(-columns // 32), columns // 8
    by_groups = {"scales": ("F16", [groups, rows]), "qzeros": ("I32", [groups, rows // 8])}
    return {
        "awq": by_groups | {"qweight": ("I32", [columns, rows // 8])},
        "gptq": by_groups | {"qweight": ("I32", [words, rows])},
        "mlx": {"weight": ("U32", [rows, words])}
        | dict.fromkeys(["scales", "biases"], ("F16", [rows, groups])),
        "fp8": {"weight": ("F8_E4M3", [rows, columns]), "weight_scale_inv": ("F16", [-(-rows // 5), groups])},
        "compressed-tensors": {
            "weight_packed": ("I32", [rows, words]),
            "weight_scale": ("F16", [rows, groups]),
            "weight_zero_point": ("I32", [-(-rows // 8), groups]),
        },
    }[method]


def quantized_seeds():
    scheme = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "symmetric": False}}
    settings = {"bits": 4, "group_size": 32, "weight_block_size": [5, 32], "config_groups": {"a": scheme}}
    for model in ("llama", "qwen3_moe", "qwen3_5"):
        config = bare.config_of(model)
        for method in ("awq", "gptq", "mlx", "fp8", "compressed-tensors"):
            tensors, values = {}, {}
            for name, entry in bare.tensors_of(config).items():
                stem, shape = name.removesuffix("weight"), entry["shape"]
                if not re.search(r"_proj(_\w+)?\.weight", name) or shape[0] % 8 or shape[1] % 32:
                    tensors[name] = entry
                    continue
                for part, (kind, sizes) in quantized_parts(method, *shape).items():
                    tensors[stem + part] = {"dtype": kind, "shape": sizes}
                if method == "compressed-tensors":
                    values[f"{stem}weight_shape"] = np.int64(shape)
                if method == "gptq" and "expert" not in name:
                    values[f"{stem}g_idx"] = np.arange(shape[1], dtype=np.int32) % (shape[1] // 32)
            key = "quantization" if method == "mlx" else "quantization_config"
            shards = dict.fromkeys(tensors, "a.safetensors") | dict.fromkeys(values, "b.safetensors")
            index = {"weight_map": {name: shard for shard, name in {v: k for k, v in shards.items()}.items()}}
            yield packed(
                {
                    "config.json": config | {key: settings | {"quant_method": method}},
                    "+a.safetensors": tensors,
                }
                | {"model.safetensors.index.json": index, "b.safetensors": safetensors.numpy.save(values)}
            )


def lora_seeds():
    for model in ("llama", "qwen3_moe", "qwen3_5", "gemma4"):
        config = bare.config_of(model)
        base = {"config.json": config, "+model.safetensors": bare.tensors_of(config)}
        shapes = {}
        for name, entry in bare.tensors_of(config).items():
            stem, shape = "base_model.model." + name.removesuffix("weight"), entry["shape"]
            if name.endswith(("q_proj.weight", "up_proj.weight", "qkv.weight", "out_proj.weight")):
                shapes |= {f"{stem}lora_A.weight": [2, shape[1]], f"{stem}lora_B.weight": [shape[0], 2]}
            elif name.endswith("embed_tokens.weight"):
                shapes |= {f"{stem}lora_embedding_A": [2, shape[0]], f"{stem}lora_embedding_B": [shape[1], 2]}
            elif name.endswith("input_layernorm.weight"):
                shapes[f"{stem}weight"] = shape
        settings = {"peft_type": "LORA", "r": 2, "alpha_pattern": {"q_.*": 3}, "use_dora": False}
        tensors = {name: {"dtype": "F16", "shape": shape} for name, shape in shapes.items()}
        yield packed(
            base | {"lora/adapter_config.json": settings, "+lora/adapter_model.safetensors": tensors}
        )
        if model == "qwen3_5":  # its first layer has no queries, and GGUF adapters need nothing of its own
            continue
        rows, columns = base["+model.safetensors"]["model.layers.0.self_attn.q_proj.weight"]["shape"]
        keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 2.0}
        factors = [
            ("blk.0.attn_q.weight.lora_a", [columns, 2], 1, 0),
            ("blk.0.attn_q.weight.lora_b", [2, rows], 1, 0),
        ]
        header = bare.gguf_header(keys | {"general.architecture": model.replace("_", "")}, factors)
        yield packed(base | {"+lora/adapter.gguf": header})


def settings_seeds():
    config, folder = bare.config_of("llama"), bare.write_model(WORK / "settings", "llama")
    model = {path.name: path.read_bytes() for path in folder.glob("*.json")}
    model["+model.safetensors"] = bare.tensors_of(config)
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 5, "top_p": 0.9, "max_length": 30}
    bans = {"suppress_tokens": [2], "begin_suppress_tokens": [3], "bad_words_ids": [[4, 5], [1]], "top_k": 2}
    others = {"sequence_bias": [[[2, 3], 1.5]], "no_repeat_ngram_size": 2, "repetition_penalty": 1.1}
    for settings in (sampling, bans, others | {"min_new_tokens": 2, "stop_strings": ["a"]}):
        yield packed(model | {"generation_config.json": settings | {"eos_token_id": [1]}})
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2")]
    pooling = {
        "modules.json": json.dumps([{"type": f"sentence_transformers.{a}", "path": b} for a, b in modules]),
        "1_Pooling/config.json": {"pooling_mode_lasttoken": True},
        "config_sentence_transformers.json": {"prompts": {"q": "a"}, "default_prompt_name": "q"},
        "sentence_bert_config.json": {"max_seq_length": 4},
    }
    yield packed(model | pooling)


def litert_seeds():
    values, halves = np.arange(16).reshape(2, 8), np.ones((2, 2), np.float16)
    graphs = [litert.Graph() for _ in range(4)]
    graphs[0].look_up(graphs[0].int4("table", values, litert.affine([1, 2], [0, 0])))
    graphs[0].int4("table", values, litert.affine([1], [8]), litert.T.UINT4)
    graphs[1].int4("blocks", values, graphs[1].blocks(halves, 4, np.zeros((2, 2), np.int8)))
    graphs[2].int4("blocks", values, graphs[2].blocks(halves, 0, shape=[1, 4]))
    graphs[3].int4("w", values)
    graphs[3].constant("w_quantized_scale", np.ones(2, np.float32))
    graphs[3].constant("w_quantized_zp", np.full(2, 8, np.int32))
    paths = [graph.save(WORK / f"{index}.tflite") for index, graph in enumerate(graphs)]
    for path in [*paths, litert.shared_offsets(WORK / "shared.tflite", 2, 3)]:
        yield packed({"model.tflite": path.read_bytes()}, b"")
    data = litert.bundle(WORK / "a.litertlm", [("n", 1, "INT32")], embedder=paths[0]).read_bytes()
    # Its sections start at multiples of 16 KiB. Closer together, more mutations hit something.
    header, model = data[:1024], paths[0].read_bytes()
    for old, new in ((16384, 1016), (16389, 1021), (32768, 1024), (32768 + len(model), 1024 + len(model))):
        assert struct.pack("<Q", old) in header
        header = header.replace(struct.pack("<Q", old), struct.pack("<Q", new))
    yield packed({"model.tflite": header + model}, b"")


def chat_seeds():
    """A template for each way of giving tools: it prints what it gets, and names what tells its format."""
    calls = [{"id": "b", "name": "a", "arguments": '{"b": 1.50, "a": [1e3, null]}'}, {"name": "b"}]
    messages = [
        {"role": "developer", "content": "a"},
        {"role": "user", "content": "b"},
        {"role": "assistant", "content": "ab", "reasoning": "a", "tool_calls": calls},
        {"role": "tool", "content": "a"},
        {"role": "tool", "content": "", "tool_call_id": "b"},
        {"role": "assistant", "content": "a "},
    ]
    tools = [{"name": "a", "description": "b", "parameters": '{"properties": {"b": {"maximum": 1e3}}}'}]
    prompt = {"messages": messages, "tools": tools, "thinking": 0, "continue_last": True}
    prompt |= {"reasoning_effort": "low", "template_arguments": '{"a": [18446744073709551616]}'}
    harmony = {"added_tokens.json": {"<|channel|>": 98, "<|message|>": 99}}
    for opening, others in (
        ("", {}),
        ("<|/tool|>", {}),
        ("[TOOL_CALLS]", {}),
        ("<|tool_call>call:", {}),
        ('<tool_call>{"name": ', {}),
        ("<|start|>assistant to=functions.", harmony),
    ):
        template = (
            "{{ tools | tojson, a }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}"
            + opening
            + "{{ call | tojson }}{% endfor %}{% endfor %}"
        )
        yield packed(bare.tokenizer_files() | others | {"chat_template.jinja": template}, json.dumps(prompt))


def tokenizer_seeds():
    yield from chat_seeds()
    spaces = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    single = [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}]
    first = {"type": "TemplateProcessing", "single": single, "special_tokens": {"s": {"ids": [0]}}}
    added = {"added_tokens_decoder": {"20": {"content": "<think>", "lstrip": True, "rstrip": True}}}
    others = {
        "tokenizer_config.json": added | {"legacy": True, "additional_special_tokens": ["ab"]},
        "added_tokens.json": {"<new>": 99},
        "special_tokens_map.json": {"bos_token": {"content": bare.SPECIALS[0]}, "unk_token": "No"},
        "chat_template.json": {"chat_template": [{"name": "default", "template": "<think>"}]},
        "generation_config.json": {"eos_token_id": [0, 2]},
    }
    for files in (
        bare.tokenizer_files(),
        bare.tokenizer_files(post_processor=first) | others,
        bare.tokenizer_files(
            pre_tokenizer=bare.splitting_at(r"\p{N}{1,3}", r"(?i:'s)| ?[^\s\p{L}]+|\s+(?!\S)")
        ),
        bare.tokenizer_files(True) | {"chat_template.jinja": "{{ bos_token ~ messages[1].content }}"},
        bare.tokenizer_files(True, pre_tokenizer=None, normalizer={"type": "Sequence", "normalizers": spaces})
        | others,
    ):
        yield packed(files, TEXT)
    for kind, pre in (
        ("llama", ""),
        ("gemma4", ""),
        ("gpt2", "llama3"),
        ("gpt2", "gpt-4o"),
        ("gpt2", "default"),
    ):
        model = bare.tokenizer_of(kind != "gpt2")["model"]
        tokens = [*model["vocab"], "<unk>", "<s>", "<|channel|>", "<|message|>"]
        types = [6 if token.startswith("<0x") else 3 if token[0] == "<" else 1 for token in tokens]
        keys = {"model": kind, "pre": pre, "tokens": tokens, "token_type": types, "eos_token_id": 2}
        keys |= {
            "scores": [-float(len(token)) for token in tokens],
            "merges": [*map(" ".join, model["merges"])],
        }
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        keys |= {"general.name": "Phi-3", "tokenizer.chat_template": bare.CHATML}
        yield packed({"model.gguf": bare.gguf_header(keys)}, TEXT)


def jinja_seeds():
    (BUILD / "variables.json").write_text(json.dumps(templates.VARIABLES))
    expressions = ["{{ " + text + " }}" for text in templates.EXPRESSIONS]
    return [text.encode() for text in [bare.CHATML, *expressions, *templates.STATEMENTS]]


def regex_seeds():
    patterns = [
        r"(?i)[a-f\d]{2,8}(-\w+)*?|\s\.",
        r"^(?!^[-+.]*$)(?=.*é)[^\W_]{1,40}$",
        r"(\p{Lu}\P{L}?(,|$)){2,}",
        r"(?P<name>\x41\u{1F600}\uD83D\uDE00|(?s:.)[]\b-]){,3}\Z",
    ]
    return [f"{pattern}\nAé1-b ,{'.' * more}".encode() for pattern in patterns for more in range(6)]


def agent_requests():
    """Paths and bodies of Responses and Messages."""
    text, schema = [{"type": "text", "text": "a"}], {"type": "object", "properties": {"a": {"enum": ["b"]}}}
    wrapped, format = "bmliYmxlYWI=", {"type": "json_schema", "schema": schema}
    custom = {
        "type": "custom",
        "name": "b",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a"},
    }
    functions = [{"type": "function", "name": "a", "parameters": schema}, {"type": "web_search"}]
    items = [
        {"role": "developer", "content": text},
        {"type": "additional_tools", "tools": [{"type": "namespace", "name": "a", "tools": [custom]}]},
        {"type": "reasoning", "summary": text, "encrypted_content": wrapped},
        {"type": "function_call", "call_id": "a", "name": "a", "arguments": "{"},
        {"type": "custom_tool_call", "call_id": "b", "name": "b", "namespace": "a", "input": "é"},
        {"type": "function_call_output", "call_id": "a", "output": text},
    ]
    allowed = {"type": "allowed_tools", "mode": "auto", "tools": functions}
    short = {"input": "a", "instructions": "b", "max_output_tokens": 2, "seed": 1, "top_logprobs": 1}
    yield "/v1/responses/input_tokens", {"input": items, "tools": functions, "tool_choice": allowed}
    yield "/v1/responses", short | {"include": ["reasoning.encrypted_content"], "text": {"format": format}}
    yield "/v1/responses", short | {"stream": True, "reasoning": {"summary": "auto"}}
    yield "/v1/responses", short | {"stream": True, "tools": [custom], "tool_choice": custom}

    answer = [
        {"type": "thinking", "thinking": "", "signature": wrapped},
        {"type": "tool_use", "id": "a", "name": "a", "input": {"a": 1}},
    ]
    found = [
        {"type": "tool_reference", "tool_name": "a"},
        {"type": "document", "source": {"type": "content", "content": text}},
    ]
    change = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "b"}}}
    turns = [
        {"role": "assistant", "content": answer},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": found}]},
        {"role": "system", "content": [change], "clear_at": "never"},
    ]
    tools = {"tools": [{"name": "a", "input_schema": schema, "defer_loading": True, "input_examples": [{}]}]}
    short = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "seed": 1, "system": text}
    yield (
        "/v1/messages/count_tokens",
        tools | {"messages": turns, "system": "x-anthropic-billing-header: a\nb"},
    )
    yield "/v1/messages", short | {"output_config": {"format": format}, "metadata": {"user_id": "a"}}
    yield "/v1/messages", short | {"stream": True, "stop_sequences": ["b"], "thinking": {"type": "adaptive"}}
    yield "/v1/messages", short | tools | {"tool_choice": {"type": "tool", "name": "a"}}


def schema_seeds():
    schemas = [random_schema(random.Random(seed), depth=2) for seed in range(48)]
    schemas += [
        {"$id": "a://b/c/d", "items": {"$ref": "../e#f"}, "$defs": {"e": {"$id": "/e", "$anchor": "f"}}},
        {"$schema": "/draft-04/", "items": [{"format": "date"}], "dependencies": {"a": ["b"]}},
        {"type": "array", "items": {"enum": [1e-7, "a"], "nullable": True}, "uniqueItems": True},
    ]
    return [f'{json.dumps(schema)}\n{{"a":[1.5,"\\n"],"b":null}}'.encode() for schema in schemas]


def write_served_model():
    """It can spell a call, and its template shows a tool by its name alone, which keeps prompts short."""
    tokenizer = bare.tokenizer_of()
    vocabulary = tokenizer["model"]["vocab"]
    for letter in '{}[]":,01nmergtus':
        vocabulary[letter] = len(vocabulary)
    for marker in ("<tool_call>", "</tool_call>", "<think>", "</think>"):
        vocabulary[marker] = len(vocabulary)
        tokenizer["added_tokens"].append({"id": vocabulary[marker], "content": marker, "special": False})
    template = (
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ a }}"
        "{% for m in messages %}<|im_start|>{{ m.content }}{% for call in m.tool_calls or [] %}"
        '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": '
        "{{ call.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>{% endfor %}<|im_start|>"
        "{% if enable_thinking %}<think>{% endif %}"
    )
    folder = bare.write_model(
        BUILD / "model", "llama", vocab_size=len(vocabulary), max_position_embeddings=128
    )
    bare.write_files(folder, {"tokenizer.json": tokenizer, "chat_template.jinja": template})


def tool_requests():
    """Chats with tools or constraints."""
    schema = {"type": "object", "properties": {"a": {"enum": [0, "b"]}}, "additionalProperties": False}
    functions = [{"name": "a", "description": "b", "parameters": schema, "strict": True}, {"name": "b"}]
    tools = [{"type": "function", "function": function} for function in functions]
    call = {"id": "a", "type": "function", "function": {"name": "a", "arguments": '{"a": "\\ud83d"}'}}
    question = {"role": "user", "content": ["a"]}
    turn = [{"role": "assistant", "content": None, "reasoning": "a", "tool_calls": [call]}]
    turn += [{"role": "tool", "tool_call_id": "a", "content": "b"}]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[:1]}}
    for fields in (
        {"tools": tools, "tool_choice": allowed, "stream": True, "logprobs": True, "max_tokens": 60},
        {"tools": tools, "tool_choice": tools[0], "parallel_tool_calls": False, "n": 2, "max_tokens": 60},
        {"tools": tools, "messages": [question, *turn], "logit_bias": {"3": -1}, "presence_penalty": 1},
        {"functions": functions, "function_call": {"name": "a"}, "stream": True, "max_tokens": 60},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
        {"structured_outputs": {"choice": ["a", "[b"]}, "logit_bias": [[3, False]], "frequency_penalty": 1},
        {"guided_regex": "a+b", "think": "high", "reasoning_budget": 2, "include_reasoning": False},
        {"format": "json", "chat_template_kwargs": {"a": [1]}, "thinking": {"budget_tokens": 1}},
        {"messages": [question, {"role": "assistant", "content": "a", "prefix": True}]},
    ):
        yield "/v1/chat/completions", {"messages": [question], "seed": 1, "max_tokens": 8} | fields


def requests_seeds():
    write_served_model()
    parts = [{"type": "text", "text": "b"}, {"type": "text", "text": "é"}]
    chat = {"messages": [{"role": "developer", "content": "a"}, {"role": "user", "content": parts}]}
    sampling = {"seed": 1, "max_tokens": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 3, "stop": ["b", "é"]}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    thinking = {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "none", "tools": []}
    for path, body in (
        ("/v1/chat/completions", chat | sampling | {"logprobs": True, "top_logprobs": 2, "n": 2}),
        ("/v1/chat/completions", chat | sampling | stream | thinking),
        ("/v1/chat/completions", chat | {"n_predict": 1, "think": False, "user": "u", "topP": 1}),
        (
            "/v1/chat/completions",
            chat | {"max_new_tokens": 1, "reasoning": {"effort": "none"}, "options": {}},
        ),
        ("/v1/completions", sampling | {"prompt": "ab é", "echo": True, "logprobs": 1, "ignore_eos": True}),
        ("/v1/completions", sampling | stream | {"prompt": [[3, 6], "a"], "echo": True, "logprobs": 0}),
        ("/v1/completions", {"prompt": [3, 4], "max_tokens": 0, "seed": 1, "best_of": 1, "min_p": 0.1}),
        ("/v1/embeddings", {"input": ["a", "b"], "dimensions": 2, "encoding_format": "base64"}),
        (
            "/v1/rerank",
            {"query": "a", "documents": ["b", {"text": "a"}], "top_n": 1, "return_documents": True},
        ),
        ("/v1/choose", chat | {"choices": ["a", "a b"], "exact": True}),
        ("/v1/choose", {"prompt": "a ", "choices": ["ab", "b"]}),
        ("/tokenize", {"content": "ab<|im_end|>", "add_special": True, "parse_special": False}),
        ("/detokenize", {"tokens": [2, 3, 6]}),
        ("/v1/embeddings", {"input": [[3, 2], [4]], "truncate": True}),
        *tool_requests(),
        *agent_requests(),
    ):
        for header in ("Authorization: Bearer key", "x-api-key: key\nRoom: 20000"):
            yield f"POST {path}\n{header}\n\n".encode() + bare.as_bytes(body)
    for line in ("GET /v1/models", "GET /v1/models/tiny", "GET /health", "GET /metrics", "OPTIONS /tokenize"):
        yield f"{line}\nAuthorization: Bearer key\nContent-Length: 0\n\n".encode()
    for host in ("localhost.:80", "[::1]:80", "127.0.0.1"):
        yield f"GET /health\nHost: {host}\n\n".encode()


def table_seeds():
    tables = [
        'Title\n\nid,text\n1,"a, ""b""\nc"\n,\n2,é\nid,text\n',
        'sep=;\r\nid;text\r\n1; "a \\"b\\""\r\n;\r\n',
        'id\ttext\n1\t"a\n2\t6"\n',
        'text\n""\na\n',
        '{"text": "a\\ud83d", "n": [1.10, NaN]}\n"b"\n[1, "c"]\n',
        '[{"text": "a"},\n{"id": 1}]',
        '{"text": {"x": "a"}, "id": {"x": 1}}',
        '{"x": {"text": "a"}}',
        '{"columns": ["id", "text"], "index": [7], "data": [[1, "a"]]}',
        '{"schema": {}, "data": [{"text": "a"}]}',
    ]
    # The first byte: nothing known; plain lines allowed; backslashes; no header.
    return [bytes([options]) + table.encode() for table in tables for options in (0, 16, 12, 64)]


def hub_seeds():
    files = "m-UD-Q4_K_M.gguf\nQ8/m-Q8_0-00001-of-00002.gguf\nmmproj-F16.gguf\nm-mtp-F16.gguf\na b.gguf"
    names = [
        "o/m",
        "o/m-MTP@refs/pr/1:q4_k_m",
        "hf.co/o/m:Q8_0@v1",
        "https://hf.co/o/m/blob/main/a%20b.gguf?download=true",
        "https://huggingface.co/o/m/tree/refs/pr/1/Q8",
        "qwen3:4b",
    ]
    yield from (f"{name}\n{files}".encode() for name in names)
    yield bare.gguf_header({"a": ["b", "c"], "d": [1.5], "e": 2}, [("t", [32, 2], 0, 0)])
    yield bare.safetensors({"t": {"dtype": "F16", "shape": [2]}})


def calls_seeds():
    """A reply for each of calls.c's families, with each kind of marker."""
    arguments = '{"a": [1.5, {"k": "é\\n"}], "b:": null}'
    call = f'{{"name": "fn", "arguments": {arguments}}}'
    replies = [
        f"So.\n<tool_call>[{call}, {call}]</tool_call>",
        f"<think>Hm</think>\n\n<tool_call>\n{call}\n</tool_call>\n<tool_call>",
        "</think>\n\n<tool_call>\n<function=fn>\n<parameter=a>\n12\n</parameter>\n"
        "<parameter=b:>\nNone\n</parameter>\n</function>",
        call.replace("arguments", "parameters"),
        f"<|channel|>analysis<|message|>Hm<|end|><|start|>assistant to=functions.fn<|channel|>commentary json"
        f"<|message|>{arguments}",
        '<|tool_call>call:fn{a:[None,{k:<|"|>é<|"|>}],c:-1e5}<tool_call|>',
        f"[TOOL_CALLS][{call}]",
        f"[THINK]Hm[/THINK][TOOL_CALLS]fn[CALL_ID]123456789[ARGS]{arguments}",
        f"[TOOL_CALLS]fn[ARGS]{arguments}[TOOL_CALLS]f",
        f"<|tool_call|>[{call}]<|/tool_call|>",
        f"[{call}]",
    ]
    for family, reply in enumerate(replies):
        for markers, options in enumerate([0, 2, 8, 1, 0, 0x48]):
            yield bytes([family, markers, options]) + reply.encode()


def saved_chat_seeds():
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "é"}, {"type": "text", "text": "\0"}]},
        {"role": "assistant", "content": "", "tool_calls": []},
        {"role": "system", "content": "Later."},
    ]
    yield json.dumps(messages).encode()
    yield json.dumps({"system": [{"text": "First."}], "messages": messages}).encode("utf-8-sig")


def dictionary(patterns):
    """The words that the parsers' sources quote."""
    sources = "".join(path.read_text() for pattern in patterns for path in sorted(ROOT.glob(pattern)))
    words = set(re.findall(r'"([^\s"\\]{2,40})"', sources)) | {
        "true",
        "null",
        "[]",
        "-1",
        "4294967295",
        "1e300",
    }
    return "".join(f'"{word}"\n' for word in sorted(words) if word.isascii() and not word.endswith(".h"))


TARGETS = {
    "gguf": (gguf_seeds, ["src/format/gguf.*", "src/model/**/*.c", "src/text/keys.h"]),
    "safetensors": (
        safetensors_seeds,
        ["src/format/safetensors.c", "src/model/checkpoint/**/*.c", "src/model/families/*/*checkpoint.c"],
    ),
    "lora": (lora_seeds, ["src/model/lora/*.c"]),
    "settings": (settings_seeds, ["src/model/checkpoint/generation.c", "src/model/checkpoint/pooling.c"]),
    "litert": (litert_seeds, ["src/format/litert*.c"]),
    "tokenizer": (tokenizer_seeds, ["src/text/*.[ch]", "src/text/chat/*.c", "src/text/calls/format.c"]),
    "jinja": (jinja_seeds, ["src/text/jinja/*.c"]),
    "regex": (regex_seeds, ["src/grammar/regex/*.c"]),
    "calls": (calls_seeds, ["src/text/calls/*.[ch]"]),
    "schema": (schema_seeds, ["src/grammar/schema/keywords.c", "src/grammar/schema/references.c"]),
    "requests": (requests_seeds, ["tools/server/**/*.c"]),
    "table": (table_seeds, ["tools/tables/csv*.c", "tools/tables/json*.c"]),
    "saved_chat": (saved_chat_seeds, ["tools/cli/chat/files.c"]),
    "hub": (hub_seeds, ["src/hub/name.c", "src/hub/choose.c"]),
}

WORK.mkdir(exist_ok=True)
shutil.rmtree(BUILD / "seeds", ignore_errors=True)
for target, (seeds, sources) in TARGETS.items():
    bare.write_files(BUILD / "seeds" / target, {str(index): seed for index, seed in enumerate(seeds())})
    (BUILD / "seeds" / f"{target}.dict").write_text(dictionary(sources))
