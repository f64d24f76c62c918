"""Each row that Python's csv and json, or pandas, writes comes back once, as a result or an error."""

import csv
import io
import json
import math
import os
import random
import re

import pandas as pd
import pytest

from running import complaint
from table_output import ADDED, records

SEEDS = range(int(os.environ.get("NIBBLE_TABLE_SEEDS", "10")))
PIECES = ["a", "text", "7", "é", "😀", ",", ";", "|", "\t", '"', '"', "'", "\n", "\r\n", " ", "\\", "\0", "{"]
QUOTINGS = [{}, {"quoting": csv.QUOTE_NONE}, {"escapechar": "\\"}]
NUMBERS = [0, -3, 1.5, 10**30, 2**63, math.nan, math.inf, None]


def random_table(rng, pieces=PIECES):
    """Column names, and rows."""
    pieces = rng.sample(pieces, rng.randint(1, len(pieces)))

    def text():
        return "".join(rng.choices(pieces, k=rng.choice([0, 1, 2, 4, 8])))

    makers = {"text": lambda i: text(), "id": lambda i: i, "note": lambda i: text()}
    makers["amount"] = lambda i: rng.choice(NUMBERS)
    names = ["text", *rng.sample(list(makers)[1:], rng.randrange(4))]
    rng.shuffle(names)
    rows = [[makers[name](i) for name in names] for i in range(rng.choice([0, 1, 3, 8, 40]))]
    scorable = ["filled" if name == "text" else makers[name](len(rows)) for name in names]
    rows.insert(rng.randint(0, len(rows)), scorable)
    missing = [None if name in ("id", "amount") else "" for name in names]
    return names, rows + [missing] * rng.choice([0, 0, 1, 2])


@pytest.fixture
def run(cli, tiny, tmp_path):
    """Gives the command the content as a file, or with no extension through a pipe."""

    def run(content, extension, *options):
        path = tmp_path / f"in{extension}"
        path.write_bytes(content.encode())
        words = ["--labels", "yes,no", "-p", "{text}", "--min-mass", 0, "--device", "cpu", "-t", 1, "--json"]
        prefix = () if extension else ["sh", "-c", f'cat "{path}" | "$0" "$@"']
        return cli("classify", tiny, path if extension else "-", *words, *options, prefix=prefix)

    return run


def check_outcomes(done):
    """Returns the rows, less the added columns."""
    assert done.returncode == 0, done.stderr
    rows = records(done.stdout)
    for row in rows:
        text = row["text"]
        blank = text is None or not text.strip(" \t\r\n")
        repeats_header = len(row) == 1 + len(ADDED) and row["error"] == "the row repeats the header"
        assert (row["label"] is None) == (row["error"] is not None) == (blank or repeats_header), row
    return [{name: value for name, value in row.items() if name not in ADDED} for row in rows]


def read_back(content, **dialect):
    """Python's reading, or None if that is no table."""
    try:
        rows = list(csv.reader(io.StringIO(content.replace("\r\n", "\n"), newline=""), **dialect))
    except csv.Error:
        return None
    rows = [row for row in rows if row]
    return rows if len({len(row) for row in rows}) == 1 else None


def is_in_doubt(content, separator, names, rows):
    """Whether quoted cells may as well be rows between two stray quotes, as docs/tables.md has it."""
    if content.startswith('"'):
        return False
    texts = [separator.join(re.sub(r"(?s)(.*\n.*)", r"'\1'", cell) for cell in row) for row in rows]
    several = [[line for line in text.split("\n") if line.strip(" \t".strip(separator))] for text in texts]
    several = [lines for lines, text in zip(several, texts, strict=True) if "\n" in text]
    if len(names) == 1:
        quoted = [text for text in texts if re.search(r'^\Z|[\n"]', text)]
        return len(several) == len(quoted) == 1 and '"' not in quoted[0]
    wide = [[line.count(separator) >= len(names) - 1 for line in lines] for lines in several]
    return any(2 * sum(lines) > len(lines) for lines in wide)


def check_csv(run, rng, content, quoting, dialect):
    names, *rows = read_back(content, **dialect)
    expected = [dict(zip(names, row, strict=True)) for row in rows]
    extension = rng.choice(["", ".csv", ".tsv", ".txt"])
    assert check_outcomes(run(content, extension, "--quoting", quoting)) == expected, content
    done = run(content, extension)
    separator = dialect["delimiter"] if len(names) > 1 else "\1"
    if done.returncode:
        assert "--quoting" in complaint(done), content
        assert quoting != "csv" or is_in_doubt(content, separator, names, rows), content
        return
    found = check_outcomes(done)
    assert len(found) == len(rows), content
    if found != expected:  # the quotes of a file that also fits another quoting may be read in that
        assert quoting != "csv", content
        others = [read_back(content, delimiter=separator, **other) for other in QUOTINGS]
        assert [names, *(list(row.values()) for row in found)] in others, content


@pytest.mark.parametrize("writer", ["csv", "pandas"])
@pytest.mark.parametrize("seed", SEEDS)
def test_quoted_cells(run, writer, seed):
    rng = random.Random(f"{writer} {seed}")
    for _ in range(4):
        names, rows = random_table(rng)
        separator, ending = rng.choice(",;\t|"), rng.choice(["\n", "\r\n"])
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
        if writer == "pandas":
            frame = pd.DataFrame(rows, columns=names)
            index = rng.random() < 0.3
            content = frame.to_csv(sep=separator, lineterminator=ending, quoting=quoting, index=index)
        else:
            text = io.StringIO()
            csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting).writerows(
                [names, *rows]
            )
            content = text.getvalue()
        dialect = {"delimiter": separator}
        assert len(read_back(content, **dialect)) == 1 + len(rows)
        check_csv(run, rng, content, "csv", dialect)


@pytest.mark.parametrize("seed", SEEDS)
def test_escaped_cells(run, seed):
    rng = random.Random(seed)
    for _ in range(2):
        names, rows = random_table(rng, [piece for piece in PIECES if piece != "\r\n"])
        dialect = {"delimiter": rng.choice(",;\t"), "escapechar": "\\", "doublequote": False}
        text = io.StringIO()
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text, lineterminator="\n", quoting=quoting, **dialect).writerows([names, *rows])
        check_csv(run, rng, text.getvalue(), "backslash", dialect)


@pytest.mark.parametrize("seed", SEEDS)
def test_cells_that_are_only_joined(run, seed):
    rng = random.Random(seed)
    for _ in range(2):
        names, rows = random_table(rng, [piece for piece in PIECES if piece[-1] not in "\t\n\\"])
        content = "".join("\t".join(map(str, row)) + "\n" for row in [names, *rows])
        check_csv(run, rng, content, "none", {"delimiter": "\t", "quoting": csv.QUOTE_NONE})


@pytest.mark.parametrize("seed", SEEDS)
def test_two_stray_quotes_take_no_rows(run, seed):
    rng = random.Random(seed)
    for _ in range(4):
        separator = rng.choice(",;\t|")
        names, rows = random_table(rng, ["a", "7", "é", "b c", "'"])
        rows += [list(rows[0]), list(rows[0])]
        rows = [["" if cell is None else str(cell) for cell in row] for row in rows]
        opener, closer = (rows[place] for place in sorted(rng.sample(range(len(rows)), 2)))
        opener[names.index("text")], closer[names.index("text")] = '"Best', 'is 6"'
        content = "".join(separator.join(row) + "\n" for row in [names, *rows])
        check_csv(run, rng, content, "none", {"delimiter": separator, "quoting": csv.QUOTE_NONE})


@pytest.mark.parametrize("seed", SEEDS)
def test_prose_of_several_lines_is_never_refused(run, seed):
    rng = random.Random(seed)
    words = ["Hi team", "thanks", "7", '"no"']

    def prose():
        starts = (rng.choice(words) + rng.choice([", ", "; ", ",\n", "\n", "\n\n"]) for _ in range(4))
        return "".join(starts) + "\nSee you\n" + rng.choice(words)

    frame = pd.DataFrame({"user": "ann", "text": [prose() for _ in range(rng.choice([1, 2, 8]))]})
    frame = frame[rng.sample(["user", "text"], 2)]
    for separator in ",;\t":
        content = frame.to_csv(sep=separator, index=False)
        assert check_outcomes(run(content, ".csv")) == frame.to_dict("records"), content


@pytest.mark.parametrize("seed", SEEDS)
def test_json_from_python(run, seed):
    rng = random.Random(seed)
    names, rows = random_table(rng)
    objects = [dict(zip(names, row, strict=True)) for row in rows]
    escaped = {"ensure_ascii": rng.random() < 0.5}
    for content in (
        "".join(json.dumps(row, **escaped) + "\n" for row in objects),
        json.dumps(objects, indent=rng.choice([None, 2]), **escaped),
        json.dumps({"count": len(rows), "items": objects}, indent=rng.choice([None, 2]), **escaped),
        json.dumps({name: [row[name] for row in objects] for name in names}, **escaped),
    ):
        found = check_outcomes(run(content, rng.choice(["", ".json", ".jsonl"])))
        assert json.dumps(found) == json.dumps(objects), content  # as text, since NaN differs from itself


@pytest.mark.parametrize("seed", SEEDS)
def test_json_from_pandas(run, seed):
    rng = random.Random(seed)
    names, rows = random_table(rng)
    frame = pd.DataFrame(rows, columns=names)
    if "amount" in names:
        frame["amount"] = frame["amount"].astype(float)
    labelled = rng.random() < 0.5
    if labelled:
        frame.index = [f"r{number}" for number in frame.index]
    plain, indexed = (json.loads(each.to_json(orient="records")) for each in (frame, frame.reset_index()))
    for orient in ("columns", "index", "split", "table", "records", "values", "lines"):
        layout = {"orient": "records", "lines": True} if orient == "lines" else {"orient": orient}
        content = frame.to_json(**layout, indent=0 if orient == "lines" else rng.choice([0, 2]))
        options = ["--columns", ",".join(names)] * (orient == "values")
        has_index = orient == "table" or (labelled and orient in ("columns", "index", "split"))
        found = check_outcomes(run(content, rng.choice(["", ".json"]), *options))
        assert found == (indexed if has_index else plain), content
