"""Each family's published template with a small vocabulary, and replies that go through probe_text."""

import functools
import json
import re
import struct
from dataclasses import dataclass

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

from vocabularies import LLAMA3, split_bytes

END_OF_TURN, STOP, MAX_TOKENS, TOOL_CALLS = 1, 2, 3, 5
NONE, REQUIRED = 1, 2
QUESTION = [{"role": "user", "content": "What now?"}]

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# As Phi-4-mini's, it takes tools only as a string on the system message.
PHI = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}"
    "{% if m.tools %}{{ '<|tool|>' + m.tools + '<|/tool|>' }}{% endif %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass
class Family:
    template: str  # a published one's name, or a source
    controls: str  # the first ends a turn
    markers: str
    reasons: bool = False
    single: bool = False
    written: str | None = None  # a list of calls, if the template does not write them

    def source(self, published):
        return (
            self.template
            if "{" in self.template
            else (published / f"templates/{self.template}.jinja").read_text()
        )


IM = "<|im_end|> <|im_start|>"
THINKING_IM = IM + " <think> </think>"
TAGS = "<tool_call> </tool_call>"
MISTRAL = "</s> [INST] [/INST] [TOOL_RESULTS] [/TOOL_RESULTS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]"
GRANITE = "<|end_of_text|> <|start_of_role|> <|end_of_role|>"
FAMILIES = {
    "qwen2.5": Family("Qwen-Qwen2.5-7B-Instruct", IM, TAGS),
    "qwen3": Family("Qwen-Qwen3-0.6B", THINKING_IM, TAGS, reasons=True),
    "qwen3-coder": Family("Qwen3-Coder", IM, TAGS),
    "qwen3.5": Family("Qwen3.5-4B", THINKING_IM, TAGS, reasons=True),
    "granite4": Family("ibm-granite-granite-4.0", GRANITE, TAGS),
    "llama3": Family(
        "meta-llama-Llama-3.1-8B-Instruct",
        "<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|>",
        "<|python_tag|>",
        single=True,
    ),
    "gpt-oss": Family(
        "openai-gpt-oss-120b",
        "<|call|> <|return|> <|start|> <|end|> <|channel|> <|message|>",
        "<|constrain|>",
        reasons=True,
        single=True,
    ),
    "gemma4": Family(
        "google-gemma-4-31B-it",
        "<|tool_response> <turn|> <|turn> <tool_response|> <|channel> <channel|> <|think|>",
        '<|tool_call> <tool_call|> <|"|>',
        reasons=True,
    ),
    "nemo": Family("mistralai-Mistral-Nemo-Instruct-2407", MISTRAL, "[TOOL_CALLS]"),
    "mistral-small": Family("Mistral-Small-3.2-24B-Instruct-2506", MISTRAL, "[TOOL_CALLS] [CALL_ID] [ARGS]"),
    "ministral": Family(
        "mistralai-Ministral-3-14B-Reasoning-2512", MISTRAL + " [THINK] [/THINK]", "[TOOL_CALLS] [ARGS]"
    ),
    "granite3": Family(
        "ibm-granite-granite-3.3-2B-Instruct", GRANITE, "<|tool_call|>", written="<|tool_call|>%s"
    ),
    "phi": Family(
        PHI,
        "<|end|> <|system|> <|user|> <|assistant|> <|tool|> <|/tool|>",
        "<|tool_call|> <|/tool_call|>",
        written="<|tool_call|>%s<|/tool_call|>",
    ),
    "generic": Family(CHATML, IM, TAGS, written="<tool_call>%s</tool_call>"),
}
# Its tokens reach across the ends of markers, names and values.
CORPUS = """<tool_call>\n{"name": "get", "arguments": {"city": "Oslo", "days": [1, 2], "on": true}}
</tool_call>
<tool_call>[{"name": "get_weather", "parameters": {}}]</tool_call>. <function=get>\n<parameter=city>\nNone\n\n
</parameter>\n</function> [TOOL_CALLS][{"id": "a"}] <|tool_call|>[] call:get{a:<|"|>b<|"|>}
assistant to=functions.get commentary json analysis final thought naïve 🙂 True False null "\\n\\"" <b>, "}"""


@functools.cache
def base_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = split_bytes(LLAMA3)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer.to_str()


def write_tokenizer(folder, family, source, markers="user-defined"):
    """The markers of calls are "control" tokens, "user-defined" ones or "text"."""
    tokenizer = Tokenizer.from_str(base_tokenizer())
    controls = ["<s>", *family.controls.split()]
    tokenizer.add_special_tokens([name for name in controls if "think>" not in name])
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in controls if "think>" in name])
    if markers != "text":
        names = family.markers.split()
        tokenizer.add_tokens(
            [AddedToken(name, special=markers == "control", normalized=False) for name in names]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": controls[1], "chat_template": source}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def with_template(vocabulary, source, path):
    """A copy of a published GGUF vocabulary, with this template in place of any other."""
    key = b"tokenizer.chat_template"
    data = vocabulary.read_bytes().replace(key, key.upper())
    text = source.encode()
    entry = struct.pack("<Q", len(key)) + key + struct.pack("<IQ", 8, len(text)) + text
    count = int.from_bytes(data[16:24], "little") + 1
    path.write_bytes(data[:16] + struct.pack("<Q", count) + entry + data[24:] + bytes(32))
    return path


def tool(name, properties=None, required=None, **schema):
    schema = {"type": "object", "properties": properties or {}, **schema}
    schema["required"] = list(schema["properties"]) if required is None else required
    return {"name": name, "description": "Does it.", "parameters": json.dumps(schema)}


class Reply:
    """The pieces of a reply, put together."""

    def __init__(self, answer):
        self.pieces, self.ids, self.refused = answer["pieces"], answer["ids"], answer.get("refused")
        self.tokens = [piece["token"] for piece in self.pieces]
        self.text = "".join(piece["text"] for piece in self.pieces)
        self.reasoning = "".join(piece["reasoning"] for piece in self.pieces)
        self.finish = self.pieces[-1]["finish"] if self.pieces else 0
        self.calls = []
        for part in (part for piece in self.pieces for part in piece["calls"]):
            if part["name"]:
                assert part["index"] == len(self.calls) and re.fullmatch("[0-9A-Za-z]{9}", part["id"])
                self.calls.append({"id": part["id"], "name": part["name"], "arguments": ""})
            else:
                assert part["index"] == len(self.calls) - 1 and part["arguments"] and not part["id"]
            self.calls[-1]["arguments"] += part["arguments"]

    def made(self):
        return [(call["name"], json.loads(call["arguments"])) for call in self.calls]

    def as_history(self):
        said = {
            "role": "assistant",
            "content": self.text,
            "reasoning": self.reasoning,
            "tool_calls": self.calls,
        }
        return [said, *({"role": "tool", "content": "ok", "tool_call_id": call["id"]} for call in self.calls)]


def reply(probe, say=(), tools=(), messages=QUESTION, thinking=None, continue_last=False, **options):
    """`say` is the reply's start, as text or tokens."""
    say = probe.encode(say) if isinstance(say, str) else list(say)
    if "json_schema" in options:
        options["json_schema"] = json.dumps(options["json_schema"])
    options = {"say": say, "max_tokens": 1000, **options}
    return Reply(
        probe.prompt(messages, thinking, tools=list(tools), continue_last=continue_last, reply=options)
    )
