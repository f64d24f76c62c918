"""A scripted model that does as an agent should, for the tests of Responses, Messages and their clients.

It answers a user by calling a tool if it has any, and otherwise with ANSWER. Asked to think, it first has
REASONING. In JSON, each string is "yes" and each number 1. The token POISON makes its next step fail."""

import json

import llamas
from serving import strict_json

ANSWER, REASONING, POISON = "very good", "no bad", "<poison>"
TOOL = {"name": "get_weather", "description": "Tell a city's weather."}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
ARGUMENTS = {"city": "yes"}
# The model sees only the last token, so a turn's header ends with a tab where a call is due.
TEMPLATE = r"""
{%- macro header(last) %}<s>assistant{{ '\t' if tools and last.role == 'user' else '\n' }}{% endmacro %}
{{- reasoning_effort or '' }}
{%- for tool in tools or [] %}{{ '<s>tool\n' }}{{ tool | tojson }}{{ '<|im_end|>\n' }}{% endfor %}
{%- for m in messages %}
    {{- header(messages[loop.index0 - 1]) if m.role == 'assistant' else '<s>' + m.role + '\n' }}
    {%- if m.reasoning_content %}{{ '<think>' + m.reasoning_content + '</think>\n\n' }}{% endif %}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ header(messages[-1]) }}{{ '<think>' if enable_thinking else '' }}{% endif %}
""".strip()
SCRIPT = {
    "Ċ": "very",
    "very": "Ġgood",
    "ĉ": "<tool_call>",
    "<think>": "no",
    "no": "Ġbad",
    "Ġbad": "</think>",
    "</think>": "very",
    '"': "yes",
    "yes": '"',
    ":": "Ġ",
    ",": "Ġ",
}
# What it takes, in this order, where a grammar bars both the script and the end of the turn.
FALLBACKS = ["}", "]", '"', "{", "[", "1", ",", ":", "<tool_call>"]


def save(folder):
    tokenizer = llamas.small_tokenizer(added=["<think>", "</think>", "<tool_call>", "</tool_call>", POISON])
    model = llamas.scripted_llama(tokenizer, {})
    model.config.max_position_embeddings = 4096
    model.model.norm.weight.fill_(20)  # no temperature or seed changes a token
    for place, token in enumerate(FALLBACKS):
        model.lm_head.weight[tokenizer.token_to_id(token)] = 0.9 - 0.09 * place
    for token, following in SCRIPT.items():
        model.lm_head.weight[tokenizer.token_to_id(following), tokenizer.token_to_id(token)] = 1.1
    model.model.embed_tokens.weight[tokenizer.token_to_id(POISON)] = float("nan")
    return llamas.save(folder, model, tokenizer, TEMPLATE)


def typed_events(data):
    """Those of a stream in which each event is named by its type."""
    *blocks, rest = data.decode().split("\n\n")
    assert not rest
    named = [block.split("\n") for block in blocks if not block.startswith(":")]
    events = [strict_json(line.removeprefix("data: ")) for _, line in named]
    assert [name for name, _ in named] == [f"event: {event['type']}" for event in events]
    return events


def chat_call(id, name=TOOL["name"], arguments=ARGUMENTS):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
