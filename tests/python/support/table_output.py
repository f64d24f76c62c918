"""Reads the tables that the command writes."""

import csv
import io
import json

ADDED = ["label", "p_yes", "p_no", "error"]


def parse(text, **dialect):
    return list(csv.reader(io.StringIO(text, newline=""), strict=True, **dialect))


def records(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]
