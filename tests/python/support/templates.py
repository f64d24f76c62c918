"""Templates that use all of the Jinja interpreter, and their variables."""

from text_probe import conversation

VARIABLES = {
    "messages": conversation(
        ("system", "  Be brief.\n"),
        ("user", 'It\'s "naïve" 🙂\t\\ \x00\x7f\u200b'),
        ("assistant", "<think>\nhm\n</think>\n\nYes."),
        ("user", ""),
    ),
    "tool": {
        "name": "sum",
        "types": ["int", None],
        "limits": {"low": -0.5, "high": 1e21},
        "on": True,
        "no": {},
    },
    "numbers": [3, 1, 2, 1],
    "s": " Hello, wide  World-é! ",
    "nothing": None,
}

EXPRESSIONS = r"""
1 + 2 * 3 - 4, 7 // 2, -7 // 2, 7 % -3, -7 % 3, 7 / 2, 2 ** 10, 2 ** -1, 2 ** 3 ** 2, -2 ** 2, true + 1
7.5 // 2, -7.5 % 2, 0.1 + 0.2, 1e16, 1e15, 1.5e-5, 0.0001, 1_000, 100.0, -0.0, 1 / 3, 123456789.125
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 'a' < 'b', [1, 2] < [1, 3], [1] == (1,), {'a': 1} == {'a': 1}, none == none
'll' in s, 5 not in numbers, 'name' in tool, 'x' in missing, not 1 in numbers, missing == missing
0 or 'x', 1 and [], none or missing, not missing, 'a' if 0 else 'b' if 0 else 'c', ('a' if 0) ~ 1 ~ none
'a' 'b' "c", 'ab' * 2, 2 * [1], [1] + [2], 'a' * -1, '\n\t\x41\u00e9\101\'', "it's", 'say "x"', (), (1,)
s[1], s[-2], s[99], s[1:4], s[:-3], s[::-1], s[8:2:-2], s[-99:99], numbers[1:], numbers[::-1], numbers[3:1]
messages[0].role, messages[-1]['role'], messages.0.role, messages[9], nothing.x, tool.limits.low, tool.absent
messages
tool
tool | tojson
messages | tojson(indent=2)
tool | tojson(indent='\t', sort_keys=true), messages | tojson(ensure_ascii=true, separators=(',', ':'))
{1: (2, 3), none: [], true: {'k': {}}} | tojson
s.strip(), s.lstrip(), s.rstrip(' !'), s | trim, 5 | trim, s.upper(), s | lower, s.title(), s | title
'hELLO wORLD' | capitalize, s.replace('l', 'L', 2), s | replace(' ', ''), s.count('l')
s.find('o'), s.rfind('o')
s.split(), s.split(' '), s.split(none, 1), s.rsplit(' ', 2), s.rsplit(maxsplit=1), ''.split(), ''.split(',')
s.startswith(' H'), s.endswith(('x', '! ')), s.removeprefix(' He'), s.removesuffix('no'), s.find('o', -9)
'a\nb\r\n\nc\n'.splitlines(), '-'.join(['a', 'b'])
'{} {{{x}}} {}'.format(1, 'b', x=none), '{1}{0}'.format(1, 2)
messages[2].content.split('</think>')[-1].lstrip('\n')
tool.get('name'), tool.get('x'), tool.get('x', 3)
tool.keys() | list, tool.values() | list, tool.items() | list
tool.items is defined, tool['items'] is callable, numbers.items is defined
dict(a=1), dict(tool.limits, low=1)
s | length, tool | length, missing | length, numbers | count, s | list, tool | list, s | first, numbers | last
missing | default('d'), nothing | default('d'), '' | d('e', true), missing | default, [] | first, 3 | string
s | safe
'42' | int, ' 4.7 ' | int, 'x' | int, 'x' | int(7), 3.9 | int, '0.5' | float, none | float, -3 | abs
numbers | join, numbers | join(', '), messages | join('|', attribute='role'), numbers | sum, numbers | min
numbers | sort, ['b', 'A', 'a'] | sort(reverse=true), messages | sort(attribute='role'), ['b', 'C'] | max
numbers | unique | list, numbers | reverse | list, s | reverse, tool | dictsort, tool | items | list
messages | map(attribute='role') | map('upper') | list, messages | map(attribute='x', default=1) | list
messages | selectattr('role', 'equalto', 'user') | list, messages | rejectattr('content') | list
numbers | select('odd') | list, numbers | reject('>', 1) | list, nothing | select | list, not ([] | select)
[tool] | selectattr('limits.low', 'lt', 0) | map(attribute='types.0') | list
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('> ', first=true)
range(3) | list, range(1, 9, 3) | list, range(3, -1, -1) | list, range(0) | length, strftime_now('%Y')
4 is even, 4 is divisibleby 3, 1 is in numbers, 1 is not eq(2), false is sameas false, 0 is false, 1 is true
""".strip().split("\n")

KINDS = "defined undefined none string mapping boolean integer float number sequence iterable callable"

STATEMENTS = [
    "{% for m in messages %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length, loop.previtem is defined, (loop.nextitem or {}).role }}{% endfor %}",
    "{% for n in numbers if n > 1 %}{{ n, loop.last, loop.length }}{% else %}none{% endfor %}",
    "{% for n in missing %}x{% else %}none{% endfor %}"
    "{% for n in numbers %}{% break %}{% else %}!{% endfor %}",
    "{% set ns = namespace(done=false) %}"
    "{% for n in numbers if not ns.done %}{{ n }}{% set ns.done = n == 1 %}{% endfor %}",
    "{% for n in range(9) %}{% if n is odd %}{% continue %}{% elif n > 5 %}{% break %}{% endif %}{{ n }}"
    "{% for c in 'ab' %}{{ loop.index }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for k, v in tool.items() %}{{ k }}={{ v }};{% endfor %}"
    "{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{% endfor %}",
    "{% set x = 1 %}{% for n in numbers %}{{ x }}{% set x = n %}{{ x }}{% endfor %}{{ x }}{{ n }}",
    "{% if 1 %}{% set a, b = 1, 2 %}{% else %}no{% endif %}{{ a + b }}",
    "{% set ns = namespace(t='a' ~ 1) %}{% set old = ns.t %}{% set ns.t = ns.t + 'b' %}"
    "{{ old + 'c', ns.t, old }}",
    "{% set x | trim | upper %} a{{ 1 }}{% set y = 2 %} {% endset %}[{{ x }}{{ y }}]"
    "{% filter upper %}b{% endfilter %}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a }}{{ b }}{{ c }}{{ g }}{{ n }}{% endmacro %}{% set g = 'G' %}"
    "{% for n in [1] %}{{ m(1) }}{{ m(1, c=3) | length }}{{ m() }}{% endfor %}",
    "{% macro tree(x) %}{% if x is mapping %}({% for k in x %}{{ k }}:{{ tree(x[k]) }}{% endfor %})"
    "{% else %}{{ x }}{% endif %}{% endmacro %}{{ tree(tool) }}",
    "{% for m in messages %}\n  {% generation %}\n{{ m.content }}{% endgeneration %}\n{% endfor %}\n\n",
    "a\r\n  {% raw %}\n {{ x }} {% if %}\n  {% endraw %}\nb\r{{ {'a': {'b': '}}'}} }}{# {{ #} { } }} %}",
    "",
    *(
        "{% for v in [missing, none, true, 1, 1.5, 'a', [], (), {}, range] %}{{ v is "
        + kind
        + " }}{% endfor %}"
        for kind in KINDS.split()
    ),
]
