"""What `nibble classify` makes of files as people save them. Python reads its output back."""

import csv
import io
import json
import random
import re

import pytest

from running import complaint, within_limits
from table_output import ADDED, parse, records

CLEAN = 'id,review text\n1,"good, really"\n2,"two\nlines"\n3,très "bad"\n'


@pytest.fixture(scope="module")
def classify(cli, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def run(content, *options, name="in.csv", prompt="{review text}?", labels="yes,no"):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        words = ["--labels", labels, "--prompt", prompt, "--min-mass", 0, "--device", "cpu", "-t", 1]
        return cli("classify", tiny, folder / name, *words, *options)

    return run


@pytest.fixture(scope="module")
def clean(classify):
    rows = parse(classify(CLEAN).stdout)
    assert [row[:2] for row in rows] == parse(CLEAN)
    assert rows[0][2:] == ADDED
    assert len({row[3] for row in rows[1:]}) == 3
    return rows


SAVED = {
    "semicolons": 'id;review text\n1;good, really\n2;"two\nlines"\n3;"très ""bad"""\n',
    "tabs": 'id\treview text\n1\tgood, really\n2\t"two\nlines"\n3\ttrès "bad"\n',
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "blank rows": "\n" + CLEAN.replace("\n2,", "\n\n  \n2,") + "\n\n",
    "bars": 'id|review text\n1|good, really\n2|"two\nlines"\n3|très "bad"\n',
    "title in a sheet": "Our reviews,\n,\n" + CLEAN,
    "title with a comma": "Survey of 2024, spring\n" + CLEAN,
    "sep line for another separator": 'sep=:\nid:review text\n1:good, really\n2:"two\nlines"\n3:très "bad"\n',
    "joined files": CLEAN.replace("\n3,", '\n\ufeff"ID","Review text"\n3,'),
    "backslashes": 'id,review text\n1,"good, really"\n2,"two\nlines"\n3,"très \\"bad\\""\n',
    "title": "Survey of 2024, spring\nExported,today\n\n" + CLEAN,
    "title like the column": "Review text\n\n" + CLEAN,
    "title with a quote": '"Our reviews\n' + CLEAN,
    "sep line": "sep=,\n" + CLEAN,
    "spaces": ' id , review text \n1, "good, really"\n2, "two\nlines"\n3, très "bad" \n',
    "trailing separator": 'id,review text,\n1,"good, really",\n2,"two\nlines",\n3,très "bad"\n',
}


@pytest.mark.parametrize("way", SAVED)
def test_saved_files_give_the_clean_result(classify, clean, way):
    assert parse(classify(SAVED[way]).stdout) == clean


@pytest.mark.parametrize("name", ["Review Text", "REVIEW_TEXT", "reviewtext", "review\u00a0text"])
def test_a_column_is_found_whatever_its_case_and_spaces(classify, clean, name):
    header, *rows = parse(classify(CLEAN.replace("review text", name)).stdout)
    assert (header[1], rows) == (name, clean[1:])


@pytest.mark.parametrize(("encoding", "line"), [("windows-1252", 5), ("utf-16", 1)])
def test_other_encodings(classify, clean, encoding, line):
    message = complaint(classify(CLEAN.encode(encoding)))
    assert f"line {line}:" in message
    assert message.endswith(" with --encoding\n")  # advice for one encoding would garble the others
    assert parse(classify(CLEAN.encode(encoding), "--encoding", encoding).stdout) == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "id,body\n1,a\n", "no column 'review text'; its columns are 'id', 'body'"),
        ("in.csv", "Title\n\nid;body\n1;a, b, c\n2;d\n", "its columns are 'id', 'body'"),
        ("in.csv", "id,kind\n1,photo\n2,review text\n3,film\n", "its columns are 'id', 'kind'"),
        ("in.csv", "id,kind,body\na1,photo,x\na2,review text,y\na3,film,z\n", "are 'id', 'kind', 'body'"),
        ("in.csv", "id,kind\na1,review text\n", "its columns are 'id', 'kind'"),
        ("in.csv", "id,kind\n\na1,photo\n\na2,review text\n\na3,film\n", "its columns are 'id', 'kind'"),
        ("in.csv", "id,kind\na1,photo\n\na2,review text\na3,review text\n", "its columns are 'id', 'kind'"),
        ("in.csv", "id,kind\n\na,review text\nb,photo\nc,film\n", "its columns are 'id', 'kind'"),
        ("in.csv", "Our data\nid,kind\n\na,review text\nb,photo\n", "no column 'review text'"),
        ("in.csv", "kind,body\nreview text,a,x\nphoto,b,y\nfilm,c,z\n", "its columns are 'kind', 'body'"),
        ("in.csv", "kind\n\nreview text\nphoto\nfilm\n", "its columns are 'kind'"),
        ("in.csv", ",kind\n0,review text\n1,film\n", "its columns are '', 'kind'"),
        ("in.csv", "kind\nphoto\nreview text\nfilm\n", "its columns are 'kind'"),
        ("in.csv", 'id,body\n1,"a\n\nreview text\nb"\n2,c\n', "its columns are 'id', 'body'"),
        ("in.csv", "1,good\n2,bad\n", "--columns"),
        ("in.csv", "id,review text\n1,a\nreview text,id\nb,2\n", "line 3: the header comes again"),
        ("in.tsv", 'id\treview text\n1\t"Best\n2\tbad\n3\tis 6"\n4\tok\n', 'line 2: a quote (")'),
        (
            "in.csv",
            'id,review text\n1,ok\n2,"Best\n3,is 6"\n',
            "--quoting none if quotes are plain text (3 rows)",
        ),
        ("in.csv", 'review text,kind\n"Best,a\nbad,b\nis 6",a\n', "--quoting"),
        ("in.csv", "", "is empty"),
        ("in.json", "[]", "is empty"),
        ("in.csv", "body\na, b\nc\n", "its columns are 'body'"),
        ("in.jsonl", '{"id": 1}\n{"body": "a"}\n', "its columns are 'id', 'body'"),
        ("in.csv", "Review text,REVIEW TEXT\na,b\n", "2 columns that could be"),
        ("in.csv", "\n\n", "is empty"),
        ("in.csv", b"review text\na\n\xf6\x80\x80\x80\n", "line 3"),
        ("in.csv", b"review text\na\xc3", "line 2"),
        ("in.csv", "review text\na\n".encode("utf-16le"), "NUL bytes"),
        ("in.txt", "review text\na\n".encode("utf-16be"), "NUL bytes"),
        ("in.json", '[\n{"review text": "a"},\n{"review text": "b"}\n', "neither one JSON value"),
        ("in", '{\n"review text": "a"\n}\n{\n"review text": "b"\n}\n', "line 4"),
        ("in.json", '[["a"], ["b"]]', "--columns"),
        ("in.json", '{"review text": ["a", "b"], "id": [1]}', 'orient="records", lines=True'),
        ("in.json", '{"review text": {"0": "a"}, "id": {"1": 1}}', "not clear where the rows"),
        ("in.json", '{"review text": "all", "rows": [{"review text": "a"}]}', "not clear where the rows"),
        ("in.json", '{"train": [{"review text": "a"}], "test": [{"review text": "b"}]}', "not clear where"),
        ("in.json", '{"source": "shop", "review text": ["a", "b"]}', "orient="),
        ("in.jsonl", '{"source": "shop", "review text": {"0": "a", "1": "b"}}', "orient="),
        ("in.json", '{"data": {"review text": ["a", "b"]}}', "orient="),
        ("in.jsonl", '{\n"review text": "all", "rows": [{"review text": "a"}]}', "put it in [ ]"),
        ("in.jsonl", "review text\na\n", "line 1: the row is not JSON"),
        ("in.xlsx", "PK", "save it as CSV"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(classify, name, content, message):
    assert message in complaint(classify(content, name=name))


def test_an_encoding_that_cannot_be_meant(classify):
    assert "NUL bytes" in complaint(classify(CLEAN.encode("utf-16"), "--encoding", "windows-1252"))
    for name in ("utf-8-sig", "utf_16_le"):
        assert "not always Python's" in complaint(classify(CLEAN, "--encoding", name), 2)


def texts_and_errors(done, column="review text"):
    return [(row[column], row["error"]) for row in records(done.stdout)]


@pytest.mark.parametrize(
    ("quoting", "texts"),
    [
        ("none", ['"Best', "C:\\\\", 'is 6"']),
        ("CSV", ["Best\n2\tC:\\\\\n3\tis 6"]),
        ("backslash", ["Best\n2\tC:\\\n3\tis 6"]),
    ],
)
def test_the_quoting_that_is_given_holds(classify, quoting, texts):
    done = classify('id\treview text\n1\t"Best\n2\tC:\\\\\n3\tis 6"\n', "--json", "--quoting", quoting)
    assert texts_and_errors(done) == [(text, None) for text in texts]


SWALLOWING = {
    "an empty number": 'id\tstars\treview text\n1\t5\t"Best\n2\t\tfine\n3\t3\tis 6"\n4\t4\tok\n',
    "a comma in a row": 'user,review text\nann,"Best\nbob,bad\ncy,fine, I guess\ndee,is 6"\ned,ok\n',
    "two rows": 'user,review text\nann,"Best\nbob,is 6"\ned,ok\n',
    "a short row": 'user,review text\nann,"Best\nbob\n\ncy,is 6"\n',
    "empty last cells": 'review text,note\n"Best,\nbad,\nis 6",\n',
    "spaces": 'id, review text\n1, "Best\n2, is 6"\n',
    "doubled quotes elsewhere": 'id\treview text\n1\t"Best\n2\tis 6"\n3\t"say ""no"""\n',
    "a true cell elsewhere": 'id,review text\n1,"Best\n2,is 6"\n3,"two\nlines"\n',
    "one column": 'review text\n"Best\nbad\nis 6"\nok\n',
    "one column, with a quotation": 'review text\n"Best\nbad\nis 6"\n"Wow"\n',
}


@pytest.mark.parametrize("way", SWALLOWING)
def test_stray_quotes_swallow_no_rows(classify, way):
    message = complaint(classify(SWALLOWING[way], name="in"))
    assert re.search(r'line 2: a quote \("\).*--quoting csv.*--quoting none', message)


LETTER = "Hi team,\nGreat food, thanks\nBest, Ann"


@pytest.mark.parametrize(
    ("users", "texts"),
    [
        (True, [LETTER, "bad"]),
        (True, ["12 High St,\nLondon,\nUK"]),
        (True, ["Dear\nall,\nthe soup\nwas cold and\ncost 1,000"]),
        (True, ["Soup\ncost 1,000", "two\nlines", LETTER]),
        (False, [LETTER, "good, really"]),
        (False, [LETTER, "two\nlines"]),
        (False, ['They said\n"no"', "bad"]),
    ],
)
def test_cells_of_several_lines_are_read_as_written(classify, users, texts):
    content = io.StringIO()
    csv.writer(content).writerows(["ann"] * users + [text] for text in ["review text", *texts])
    assert texts_and_errors(classify(content.getvalue(), "--json")) == [(text, None) for text in texts]


def test_one_quoting_holds_for_all_rows(classify):
    texts = ['"Great" film', '"Wow"', '"open', 'is 6"']
    done = classify("id\treview text\n" + "".join(f"1\t{text}\n" for text in texts), "--json")
    assert texts_and_errors(done) == [(text, None) for text in texts]


def test_empty_rows_are_rows(classify):
    empty = ("", "'review text' is empty")
    good, bad = ("good", None), ("bad", None)
    assert texts_and_errors(classify('review text\ngood\n""\nbad\n""\n', "--json")) == [
        good,
        empty,
        bad,
        empty,
    ]
    assert texts_and_errors(classify("a,review text\n1,good\n,\n2,bad\n", "--json")) == [good, empty, bad]
    assert texts_and_errors(classify("a,review text\n,good\n,\n", "--json")) == [good, empty]
    assert texts_and_errors(classify("a,review text\n1,good\n,\n,\n", "--json")) == [good, empty, empty]


def test_an_empty_list_or_object_is_no_text(classify):
    done = classify('{"review text": [ ]}\n{"review text": {}}\n{"review text": "[]"}\n', name="in.jsonl")
    assert [error for _, error in texts_and_errors(done)] == ["'review text' is empty"] * 2 + [None]


def test_json_lines_may_have_one_line(classify):
    done = classify('{"review text": "a", "replies": [{"review text": "b"}]}\n', name="in.jsonl")
    assert texts_and_errors(done) == [("a", None)]


@pytest.mark.parametrize(
    "top",
    ["Our reviews\n\nreview text", "Exported,2024-01-22\n\nreview text,user", "By,Ann\n\nreview text,a,b"],
)
def test_notes_may_stand_above_a_table_that_has_no_numbers(classify, top):
    cells = ",x" * top.split("\n")[-1].count(",")
    done = classify(f"{top}\ngood{cells}\nbad{cells}\n", "--json")
    assert texts_and_errors(done) == [("good", None), ("bad", None)]


def test_a_header_alone_is_a_table_of_no_rows(classify):
    done = classify("id,review text\n")
    assert (done.returncode, parse(done.stdout)) == (0, [["id", "review text", *ADDED]])


def test_a_repeated_header_of_one_column_is_not_scored(classify):
    done = classify("review text\na\nreview text\n", "--json")
    assert texts_and_errors(done) == [("a", None), ("review text", "the row repeats the header")]


@pytest.mark.parametrize("way", ["semicolons", "tabs", "BOM and CRLF"])
def test_columns_name_a_file_with_no_header(classify, clean, way):
    content = SAVED[way].split("\n", 1)[1]
    assert parse(classify(content, "--columns", "id, review text").stdout) == clean


def test_options_that_do_not_fit_the_file(classify):
    content = '{"review text": "a"}\n'
    for copies in (1, 2):
        assert "no --columns" in complaint(classify(content * copies, "--columns", "a", name="in.jsonl"))
    assert "is JSON" in complaint(classify(content, "--quoting", "none", name="in.jsonl"))
    assert "csv, none or backslash" in complaint(classify(CLEAN, "--quoting", "all"), 2)


def test_json_as_python_and_javascript_write_it(classify):
    texts = ['"a", "x": NaN', '"b", "x": 1e999', r'"\ud83d \ude00\ud83d\ude00 \\ud83d"', "NaN"]
    done = classify("".join(f'{{"review text": {text}}}\n' for text in texts), name="in.jsonl")
    *scored, (_, error) = texts_and_errors(done)
    assert scored == [("a", None), ("b", None), ("\ufffd \ufffd😀 \\ud83d", None)]
    assert error == "'review text' is empty"


def test_the_lines_of_a_cell_past_the_limit_do_not_become_rows(classify):
    content = '"review text"\na\n"b' + ("\n" + "c" * 2**20) * 17 + '"\n'
    assert "line 3: a quote is not closed within 16 MiB" in complaint(classify(content))


def test_a_bad_row_fails_alone(classify, clean):
    good = '1,"good, really"\n'
    bad = ["2,too,many\n", "3\n", '4,"never closed\n', "5,\n", "6," + "long " * 300 + "\n"]
    bad.append("7," + "x" * (17 << 20) + "\n")
    done = classify("id,review text\n" + good.join(bad) + good)
    rows = parse(done.stdout)[1:]
    assert done.returncode == 0
    assert rows[1::2] == [clean[1]] * len(bad)
    assert [row[:2] for row in rows[:6:2]] == [["2", "too,many"], ["3", ""], ["4", '"never closed']]
    for row, cause in zip(rows[::2], ["3 cells", "1 cell,", "quote", "empty", "1024", "16 MiB"], strict=True):
        assert row[2:5] == ["", "", ""]
        assert cause in row[5]
    assert "line 2: the row has 3 cells" in done.stderr
    assert "6 with an error" in done.stderr


@pytest.fixture
def embed_within_limits(cli, tiny, tmp_path):
    def run(name, content):
        (tmp_path / name).write_text(content)
        return within_limits(
            cli, "embed", tiny, tmp_path / name, "--device=cpu", "--type=keep", "-t", 1, "--pooling=last"
        )

    return run


@pytest.mark.unsanitized
@pytest.mark.parametrize("name", ["in.jsonl", "in"])
@pytest.mark.parametrize(
    ("message", "depth", "count"), [("1048576 values", 1, 2**24 // 3 - 20), ("64 deep", 64, 0)]
)
def test_a_row_of_too_much_json_fails_alone(embed_within_limits, name, message, depth, count):
    line = '{"text": "a", "x": ' + "[" * depth + "{}," * count + "0" + "]" * depth + "}"
    in_strings = {"text": "b", "x": '\\"' + "[" * 65, "y": "," * 2**20}
    bad, good = records(embed_within_limits(name, f"{line}\n{json.dumps(in_strings)}\n").stdout)
    assert (message in bad["error"], bad["text"] == line, good["error"]) == (True, True, None)


PAST_LIMITS = {
    "65536 different keys": ("in.jsonl", lambda: json.dumps(dict.fromkeys(range(10**6), 0))),
    "line 1: the row has more than 65536 cells": ("in.csv", lambda: "text" + ",a" * 65536 + "\na\n"),
    "limits for one JSON value": ("in.json", lambda: "[" * 65 + "]" * 65),
    "line 1: the row is longer than 16 MiB": ("in.csv", lambda: "text," + "a" * 2**24 + "\na,b\n"),
}


@pytest.mark.unsanitized
@pytest.mark.parametrize("message", PAST_LIMITS)
def test_columns_past_a_limit_stop_the_job(embed_within_limits, message):
    name, make = PAST_LIMITS[message]
    assert message in complaint(embed_within_limits(name, make()))


@pytest.mark.unsanitized
def test_quotes_that_never_close_are_not_followed_again_and_again(embed_within_limits):
    done = embed_within_limits("in.csv", '"text",b,c\na,b,c\n' + 'x",y,"z\n' * 20_000)
    assert len(records(done.stdout)) == 20_001


@pytest.mark.parametrize(("header", "start"), [("id\treview text", "1\t"), ("review text", "")])
def test_without_commas_to_guard_quotes_may_be_text(classify, header, start):
    texts = ['"Great" film, 5" tall', '"open', "a, b; c"]
    done = classify("\n".join([header, *(start + text for text in texts)]), "--json")
    assert [(row["review text"], row["error"]) for row in records(done.stdout)] == [(t, None) for t in texts]


def test_spaces_around_a_cell_are_written_back_but_not_scored(classify, clean):
    rows = parse(classify('id,review text\n 1 ," good, really "\n').stdout)
    assert rows[1:] == [[" 1 ", " good, really ", *clean[1][2:]]]


def test_a_space_may_stand_before_a_quote(classify, clean):
    assert parse(classify('id,review text\n1, "good, really"\n').stdout) == clean[:2]


def test_quotes_that_were_not_doubled_fail_their_row(classify):
    content = 'review text,id\n"a "fine" film, they say",1\n"good, really",2\n'
    bad, good = records(classify(content, "--json").stdout)
    assert ("--quoting" in bad["error"], good["error"]) == (True, None)


def test_json_lines_keep_their_values_as_spelled(classify, clean):
    kept = '{"id": 123456789012345678901, "x": [1.10,{"}":null}], "review text": "good, really"'
    lines = [
        kept + " }",
        "",
        '{"review text": ',
        "[1]",
        '{"id": 2}',
        '{"review text": null}',
        '"two\\nlines"',
    ]
    done = classify("\n".join(lines), name="in")
    assert done.stdout.startswith(kept + ', "label": ')
    rows = records(done.stdout)
    assert [rows[0]["p_yes"], rows[-1]["p_yes"]] == [float(clean[1][3]), float(clean[2][3])]
    assert [row["review text"] for row in rows[1:3]] == lines[2:4]
    assert "line 3: the row is not JSON" in done.stderr
    for row, cause in zip(
        rows[1:-1], ["not JSON", "not a JSON object", "no 'review text'", "empty"], strict=True
    ):
        assert row["label"] is row["p_yes"] is None
        assert cause in row["error"]


def test_the_extension_picks_the_format(classify, clean, tmp_path):
    classify(CLEAN, "-o", tmp_path / "out.TSV")
    assert parse((tmp_path / "out.TSV").read_text(), delimiter="\t") == clean
    classify(CLEAN, "-o", tmp_path / "out.jsonl")
    assert [list(row) for row in records((tmp_path / "out.jsonl").read_text())] == [clean[0]] * 3
    classify('{"review text": "a", "n": null}\n{"m": [1, 2]}', "-o", tmp_path / "out.csv", name="in.jsonl")
    rows = parse((tmp_path / "out.csv").read_text())
    assert [row[:3] for row in rows] == [["review text", "n", "m"], ["a", "", ""], ["", "", "[1,2]"]]


@pytest.mark.parametrize("name", ["in", "in.txt"])
def test_tabs_stay_tabs_unless_the_file_is_called_csv(classify, clean, name):
    assert parse(classify(SAVED["tabs"], name=name).stdout, delimiter="\t") == clean


def test_input_columns_are_never_lost_to_added_ones(classify):
    (row,) = records(classify("label,input_label,review text,a,a\n1,2,3,4,5\n", "--json").stdout)
    assert list(row.values())[:5] == list("12345")
    assert [next(iter(row)), *list(row)[5:]] == ["input_label", *ADDED]


def test_no_cell_runs_as_a_formula(classify):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "-", "＝1", "-1e", "-1\0+A1"]
    harmless = ["-3", "+1.5e-7", "-1.234,50", "-12%", "a=b", "1-2"]
    content = "=id,review text\n" + "".join(f'"{cell}",a\n' for cell in formulas + harmless)
    rows = parse(classify(content, labels="=a,-b").stdout.replace("\0", "~"))
    expected = ["'" + cell.replace("\0", "~") for cell in ["=id", *formulas]] + harmless
    assert [row[0] for row in rows] == expected
    assert rows[1][2] in ("'=a", "'-b")
    assert records(classify(content, "--json").stdout)[0]["=id"] == "=1+1"


def test_a_character_between_two_blocks_of_ascii(classify):
    """Such blocks bypass the decoder."""
    head, padding = "review text,padding\na,", "x" * 2**16
    cell = padding[len(head) + 1 :] + "é" + 2 * padding
    content = (head + cell + "\n").encode()
    assert content[2**16 - 1 : 2**16 + 1] == "é".encode()
    assert records(classify(content, "--json").stdout)[0]["padding"] == cell
    assert "line 2: the text is not UTF-8" in complaint(classify(content.replace(b"\xa9", b"")))


@pytest.mark.parametrize("seed", range(6))
def test_random_tables_come_back_whole(classify, seed):
    """The padding carries rows, line ends and characters across the reader's blocks."""
    rng = random.Random(seed)
    pieces = ["a", "é", "😀", ",", ";", "\t", '"', "\n", " ", "\\", "{x}"]
    rows = [
        [
            "é" * rng.randrange(3000),
            *("a" + "".join(rng.choices(pieces, k=rng.randrange(8))) + "b" for _ in "12"),
        ]
        for _ in range(70)
    ]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=",;\t"[seed % 3], quoting=seed % 2, lineterminator="\r\n")
    writer.writerows([["padding", "review text", "other"], *rows])
    encoding = ["utf-8", "utf-16"][seed // 3]
    content = text.getvalue().encode(encoding)
    assert [row[:3] for row in parse(classify(content, "--encoding", encoding).stdout)[1:]] == rows
    as_json = records(classify(content, "--encoding", encoding, "--json").stdout)
    assert [[*list(row.values())[:3], row["error"]] for row in as_json] == [[*row, None] for row in rows]


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl"])
def test_damaged_rows_leave_a_well_formed_output(classify, name):
    rng = random.Random(0)
    start, sample = (
        ("id,review text", '1,"a, é"') if name == "in.csv" else ("", '{"review text": "é", "n": [1]}')
    )
    lines = [start, sample]
    for _ in range(300):
        at = rng.randrange(len(sample))
        lines.append(sample[:at] + rng.choice(["", '"', ",", "\\", "\0", "}", "\r"]) + sample[at + 1 :])
    rows = records(classify("\n".join(lines), "--json", name=name).stdout)
    assert len(rows) > 250
    assert all((row["label"] is None) != (row["error"] is None) for row in rows)


def test_json_lines_are_accepted_as_python_accepts_them(classify):
    rng = random.Random(1)
    sample = '{"review text": "a", "n": -1.5, "m": {"k": [true]}}'
    places = [rng.randrange(len(sample)) for _ in range(400)]
    lines = [sample[:at] + rng.choice(["", *'{}:," 1']) + sample[at + rng.randrange(2) :] for at in places]
    for line, row in zip(lines, records(classify("\n".join(lines), name="in.jsonl").stdout), strict=True):
        try:
            expected = json.loads(line)
        except ValueError:
            expected = {"review text": line}
        assert {name: value for name, value in row.items() if name not in ADDED} == expected
