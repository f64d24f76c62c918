"""The Jinja interpreter against jinja2, set up by transformers."""

import os
import random
import subprocess

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template as compile_template

from templates import EXPRESSIONS, STATEMENTS, VARIABLES
from text_probe import Probe, Refused, conversation


@pytest.fixture(scope="module")
def probe(build_dir):
    with Probe(build_dir) as probe:
        yield probe


def assert_same(probe, template):
    assert probe.render(template, **VARIABLES) == compile_template(template).render(**VARIABLES), template


@pytest.mark.parametrize("template", ["{{ " + text + " }}" for text in EXPRESSIONS] + STATEMENTS)
def test_output_equals_jinja2(probe, template):
    assert_same(probe, template)


def test_the_default_of_a_number_may_be_none(probe):
    assert_same(probe, "{{ s | int(none), s | float(default=none), '7' | int(none) }}")


def test_white_space_control(probe):
    rng = random.Random(1)

    def gap():
        return "".join(rng.choices([" ", "\t", "\n", "\r\n", "x", "\u00a0"], k=rng.randrange(4)))

    def tag(opener, inside, closer):
        closing_signs = ["", "-"] if closer == "}}" else ["", "-", "+"]
        return (
            f"{gap()}{opener}{rng.choice(['', '-', '+'])} {inside} {rng.choice(closing_signs)}{closer}{gap()}"
        )

    for _ in range(400):
        body = [tag("{{", "1", "}}"), tag("{#", "c", "#}"), tag("{%", "set a = 1", "%}")]
        assert_same(probe, tag("{%", "if 1", "%}") + "".join(rng.sample(body, 2)) + tag("{%", "endif", "%}"))


def test_random_expressions(probe):
    rng = random.Random(2)
    # Variables, because jinja2 forgives some errors when it folds constants.
    values = [0, 2, -3, 0.5, True, None, "ab", "", "b", [2, 0], []]
    variables = {f"v{i}": value for i, value in enumerate(values)}
    atoms = [*variables, "missing"]
    operators = ["+", "-", "*", "/", "//", "~", "==", "<", ">=", "in", "not in", "and", "or", "if v1 else"]
    suffixes = ["", "", "", "[1:]", "[-1]", " | length", " | string", " | list", " is string", " | first"]

    def expression(depth):
        if depth == 0:
            return rng.choice(atoms)
        text = f"{expression(depth - 1)} {rng.choice(operators)} {expression(rng.randrange(depth))}"
        return rng.choice([text, f"({text}){rng.choice(suffixes)}", f"(not {text})"])

    agreed = 0
    for _ in range(1600):
        template = "{{ " + expression(2) + " }}"
        try:
            expected = compile_template(template).render(**variables)
        except Exception:
            with pytest.raises(Refused):
                probe.render(template, **variables)
        else:
            assert probe.render(template, **variables) == expected, template
            agreed += 1
    assert agreed > 300


@pytest.mark.parametrize(
    ("expression", "literal"),
    [
        ("'<' + content + '>'", " a<b>\n"),
        ("('<' ~ content | trim ~ '>')[:-2]", "a<b"),
        ("content | upper | replace('B', 'x')", " A<>\n"),
        ("content.split('<') | reverse | join('<')", "b>\n a"),
        ("[content] | tojson", " a<b>\\n"),
        ("'<{}>'.format(content[::-1])", "\n>b<a "),
    ],
)
def test_users_text_keeps_its_mark(probe, expression, literal):
    template = (
        "{% macro m() %}{% set x %}{{ " + expression + " }}{% endset %}({{ x }}){% endmacro %}{{ m() }}"
    )
    assert probe.ask(template=template, variables={"content": " a<b>\n"})["literal"] == literal


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("a\n\n{{ raise_exception('Roles must alternate') }}", "line 3: Roles must alternate"),
        ("{% include 'x' %}", "the tag 'include'"),
        ("{% break %}", "the tag 'break'"),
        ("{{ s | wordwrap }}", "the filter 'wordwrap' is not supported"),
        ("{{ s is escaped }}", "the test 'escaped' is not supported"),
        ("{{ numbers.append(1) }}", "'append' is undefined or not supported"),
        ("{{ s.__class__.x }}", "'__class__' is undefined"),
        ("{{ '%s' % 1 }}", "formatting with %"),
        ("{{ s | trim(1, 2) }}", "'trim' with these arguments"),
        ("{{ 2 ** 64 }}", "more than 64 bits"),
        ("{{ 1 // 0 }}", "division by zero"),
        ("{{ s + 1 }}", "expected a string, not an integer"),
        ("{% if s %}", "expected 'endif', but the template ends"),
        ("{% for a in s %}{% endif %}", "expected 'endfor', not 'endif'"),
        ("{% endfor %}", "'endfor' closes nothing"),
        ("{{ 'a }}", "a string is not closed"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "nests more than"),
        pytest.param("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "nests more than", id="brackets"),
        pytest.param("{% if 1 %}" * 5000, "nests more than", id="blocks"),
        (
            "{% set n = namespace(v=1) %}{% for i in range(999) %}{% set n.v = [n.v] %}{% endfor %}{{ n.v }}",
            "nests",
        ),
        ("{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps"),
        ("{{ s * 10 ** 12 }}", "MiB of memory"),
        ("{{ range(10 ** 12) }}", "MiB of memory"),
        pytest.param("x" * 600_000, "longer than", id="long"),
    ],
)
def test_failures_name_their_cause(probe, template, message):
    with pytest.raises(Refused) as failure:
        probe.render(template, **VARIABLES)
    assert message in str(failure.value)


def test_cut_templates_give_output_or_an_error(probe):
    refused = 0
    for template in STATEMENTS[:14]:
        for end in range(len(template)):
            try:
                text = probe.render(template[:end], **VARIABLES)
            except Refused:
                refused += 1
            else:
                assert text == compile_template(template[:end]).render(**VARIABLES)
    assert refused > 1000


def test_a_long_chat_built_by_adding_stays_within_the_limits(probe):
    template = (
        "{% set ns = namespace(out='') %}{% for m in messages %}"
        "{% set ns.out = ns.out + '<' + m.role + '>' + m.content | trim %}{% endfor %}{{ ns.out }}"
    )
    assert (
        probe.render(template, messages=conversation(("user", "x" * 200)) * 5000)
        == ("<user>" + "x" * 200) * 5000
    )


def test_a_german_locale_changes_nothing(build_dir, tmp_path):
    if not os.path.exists("/usr/share/i18n/locales/de_DE"):
        pytest.skip("the sources of the German locale are not installed")
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "de_DE"], check=True)
    template = "{{ 0.5 + x, '1.25' | float, [x] | tojson, strftime_now('%A %B') }}"
    with Probe(build_dir, {"LOCPATH": str(tmp_path), "LC_ALL": "de_DE"}) as german:
        reply = german.ask(template=template, variables={"x": 0.25})
    assert reply["decimal_point"] == ","
    assert reply["text"] == compile_template(template).render(x=0.25)
