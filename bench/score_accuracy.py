"""Compares `classify`, with default settings, with transformers in float32.

    python bench/score_accuracy.py reviews.txt MODEL...

The file has one review a line. A row's difference is that of the first label's probability. The check of
the labels' mass is off, since a model may not say the long ones. The package nibble must be installed, or
build/python be on PYTHONPATH.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from nibble import Model

PROMPT = "Is this review positive? Answer Yes or No. {text}"
LABELS = {"one token": ["Yes", "No"], "several tokens": ["Yes, it is", "No, it is not"]}


def spellings(label):
    return [space + first + label[1:] for space in ("", " ") for first in (label[0], label[0].swapcase())]


def log_likelihoods(model, cache, row, answers):
    """Of each answer's ids after the row's. All run in one pass, under a mask that keeps them apart."""
    cached = cache.get_seq_length()
    ids, positions, owners = list(row), list(range(len(row))), [-1] * len(row)
    outputs = []  # for each answer, where the logits of its tokens are
    for owner, answer in enumerate(answers):
        outputs.append([len(row) - 1, *range(len(ids), len(ids) + len(answer) - 1)])
        ids += answer[:-1]
        positions += range(len(row), len(row) + len(answer) - 1)
        owners += [owner] * (len(answer) - 1)
    owners = torch.tensor(owners)
    sees = ((owners[None] == -1) | (owners[None] == owners[:, None])).tril()
    sees = torch.cat([torch.ones(len(ids), cached, dtype=torch.bool), sees], 1)
    mask = torch.where(sees, 0.0, -torch.inf)[None, None]
    # By position, as the cache's keyword differs between versions, and an unknown one is ignored.
    logits = model(torch.tensor([ids]), mask, torch.tensor([positions]) + cached, cache).logits[0]
    cache.crop(-len(ids))
    logprobs = logits.double().log_softmax(1)
    return [logprobs[at, answer].sum().item() for at, answer in zip(outputs, answers, strict=True)]


@torch.inference_mode()
def expected_probabilities(name, texts):
    """[rows, sets of labels]: the probability of each set's first label."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    chats = [[{"role": "user", "content": PROMPT.format(text=text)}] for text in texts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    shared = sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*prompts, strict=False)))
    shared -= 1  # so that every row keeps a token
    cache = DynamicCache()
    model(torch.tensor([prompts[0][:shared]]), None, None, cache)
    words = [word for labels in LABELS.values() for label in labels for word in spellings(label)]
    answers = tokenizer(words, add_special_tokens=False).input_ids
    likelihoods = np.exp([log_likelihoods(model, cache, ids[shared:], answers) for ids in prompts])
    by_label = likelihoods.reshape(len(texts), len(LABELS), 2, -1).sum(3)
    return by_label[:, :, 0] / by_label.sum(2)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("models", nargs="+", help="hub names or checkpoint folders")
    parser.add_argument("--types", nargs="*", default=["auto"], help="to compare (default: auto)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--keep", type=Path, help="a folder for transformers' results on this file, to reuse")
    arguments = parser.parse_args()
    texts = arguments.file.read_text().splitlines()
    for name in arguments.models:
        kept = arguments.keep and arguments.keep / f"{Path(name).name}.npy"
        expected = np.load(kept) if kept and kept.exists() else expected_probabilities(name, texts)
        if kept:
            np.save(kept, expected)
        for kind in arguments.types:
            with Model(name, arguments.device, type=kind) as model:
                for column, (title, labels) in enumerate(LABELS.items()):
                    ours = model.classify(texts, labels, PROMPT, min_mass=0)[:, 0]
                    differences = abs(ours - expected[:, column])
                    print(
                        f"{name} as {model.type}, labels of {title}: "
                        f"{differences.mean():.4f} on average, {differences.max():.4f} at worst",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
