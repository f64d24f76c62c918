"""Scripted models that reason before they answer, one for each format of reasoning."""

import itertools

import llamas

PENALTY = 1.5
TURNS = "{% for m in messages %}{{ '<s>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
OFF = "{% if enable_thinking is false %}"
# The control tokens, the user-defined ones and the template.
FORMATS = {
    "think": (
        [],
        ["<think>", "</think>"],
        llamas.CHATML + OFF + "{{ '<think>\n\n</think>\n\n' }}{% endif %}",
    ),
    "opened": ([], ["<think>", "</think>"], llamas.CHATML + "{{ '<think>\n' }}"),
    "gemma": (
        [],
        ["<|channel>", "<channel|>"],
        llamas.CHATML + OFF + "{{ '<|channel>thought\n<channel|>' }}{% endif %}",
    ),
    "harmony": (
        ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"],
        [],
        "{{ reasoning_effort }}" + TURNS + "<|start|>assistant",
    ),
}
WORDS = ["assistant", "analysis", "commentary", "fin", "al", "thought", "hm", "so", "json", "\n\n"]
TO_FINAL = "<|end|> <|start|> assistant <|channel|> fin al"
REPLIES = {
    "think": "<think> Ċ hm </think> \n\n yes",
    "opened": "hm </think> \n\n yes",
    "gemma": "<|channel> thought Ċ hm <channel|> yes",
    "harmony": f"<|channel|> analysis <|message|> hm {TO_FINAL} <|message|> yes <|return|>",
}
HI = [{"role": "user", "content": "hi"}]


def tokenizer_of(format):
    controls, defined_by_user, _ = FORMATS[format]
    tokenizer = llamas.small_tokenizer(added=defined_by_user + WORDS)
    tokenizer.add_special_tokens(controls)
    return tokenizer


def replying(folder, format, reply):
    """A token that comes twice has two successors: the repeat penalty turns the model to the second."""
    tokenizer = tokenizer_of(format)
    llama = llamas.scripted_llama(tokenizer, {})
    ids = [
        tokenizer.token_to_id(token)
        for token in ["assistant" if format == "harmony" else "Ċ", *reply.split(" ")]
    ]
    for place, (token, following) in enumerate(itertools.pairwise(ids)):
        if not llama.lm_head.weight[following, token]:
            llama.lm_head.weight[following, token] = 3 - 0.02 * place
    return llamas.save(folder, llama, tokenizer, FORMATS[format][2])
