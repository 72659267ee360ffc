#!/usr/bin/env python3
"""Write expected.json: what Jinja, as transformers 5.17 sets it up, makes of each expression and template below."""
import json
from pathlib import Path

from transformers.utils.chat_template_utils import _compile_jinja_template

VARIABLES = {
    "s": " It's a-b  c_d\tÉé\nx ",
    "n": None,
    "d": {"b": 1, "a": [1.5, None, True], "C": {"é\"<": "😀\n\x7f\x01'"}, "e": {}, "f": []},
    "m": [{"role": "user", "n": 2, "k": {"x": "B"}}, {"role": "Tool", "n": 1, "k": {"x": "a"}}, {"role": "user", "n": 3}],
    "w": ["b", "A", "a", "C"],
    "floats": [1.0, 0.1, 1e-7, 1e16, 1.5e300, 123456789012345.6, 0.0001, -0.0],
}

TESTS = "iterable sequence mapping string number integer float boolean none defined true false callable"
VALUES = "n s d w 1 1.0 true nothing range(2) (1,2) w[1:] (w|map('upper')) (w+w)"

# Separated by semicolons or lines.
EXPRESSIONS = r"""
n; true; d; w; m; floats[2]; floats[3]; floats[3]|string; (1, 'a'); (1,); nothing; 'a' ~ n ~ true
7 / 2; 6 / 2; -7 // 2; -7 % 3; 2 ** 10; 'ab' * 2; w + w; 1 < 2 < 3; 1 == 1.0; true + 1; n or 'x'; 0 and 1; 'x' if n
{'items': 1, 'get': 2}.items()|list; {'get': 2}.get('get'); w[1:].index('a'); (w + w).count('a'); 'a' 'b'; '\x41\u00e9\101\q'; 'a' in d; 'a' not in s
s[1:4]; s[::-1]; s[-3:]; s[-2]; w[::2]; w[9]; m.0.role; w[-1]; w[3:0:-1]; 'a' in nothing
s.strip(); s.strip(' x'); s.strip(none); '\x1c a\x1f'.strip(); s.lstrip(' I'); s.rstrip(); s.split(); s.split(' ')
s.split(' ', 2); s.split(none, 1); s.split(maxsplit=2); s.split(sep='-'); s.split(' ', -1); ''.split(); ''.split(',')
s.rsplit(' ', 2); s.rsplit(none, 1); s.rsplit(); s.rsplit(maxsplit=0); s.partition('-'); s.rpartition(' '); s.partition('?')
s.rpartition('?'); s.removeprefix(' I'); s.removesuffix('x '); s.title(); s.capitalize(); 'éA b'.capitalize(); s.swapcase()
s.casefold(); 'Straße'.casefold(); s.upper(); s.lower(); s.splitlines(); 'a\rb\r\nc\x0bd\u2028e\n'.splitlines()
'a\r\nb\n'.splitlines(true); 'a\nb'.splitlines(keepends=true); s.find('é'); s.find(' ', 2); s.find(' ', 2, 3); s.rfind(' ', 0, -2)
s.index('x'); s.rindex('a'); s.count(' '); s.count(' ', 3); s.count(''); s.startswith('It', 1); s.startswith(('x', ' '))
s.endswith('x', 0, -1); s.replace(' ', '_', 2); 'ab'.replace('', '-'); '-4'.zfill(5); 'a'.center(4); 'ab'.center(5, '*')
'a'.ljust(3, '.'); 'a'.rjust(3); s.expandtabs(4); 'Ab Cd'.istitle(); 'AB'.istitle(); '12'.isdecimal(); '½'.isdigit()
'½'.isnumeric(); '1a'.isalnum(); '\x1c'.isspace(); ', '.join(w); '{0} {x} {0:>5}'.format('a', x=n); '{:.1f}'.format(2.25)
w.index('a'); w.count('a'); w.copy(); d.copy(); d.get('z'); d.get('z', 1); d.keys()|list; d.values()|first; d.items()|list|last
d|tojson; d|tojson(indent=2); d|tojson(indent=0); d|tojson(indent='\t'); d|tojson(ensure_ascii=true); d|tojson(true)
d|tojson(sort_keys=true); d|tojson(separators=(',', ':')); d|tojson(indent=1, separators=[';', '=']); floats|tojson
{1: 2, none: 3, true: 4}|tojson; (1, 2)|tojson; d|tojson(indent=none); (s|tojson) + '<'; ('<'|safe) ~ '<'
n|default('x'); n|default('x', true); ''|default('x', boolean=true); nothing|default(default_value='y'); nothing|d
s|trim; s|trim(' x'); s|trim(chars=' x'); '\x1c a'|trim; n|trim; nothing|trim; s|title; s|capitalize; s|upper; 5|upper; s|length
nothing|length; d|count; s|replace(' ', '_'); s|replace(' ', '_', 1); s|replace(old=' ', new='_', count=2); 12|replace(1, 3)
s|indent; s|indent(2, true); 'a\n\nb\n'|indent(2); 'a\n\nb'|indent(width=1, first=true, blank=true); 'a\nb'|indent('> ')
w|join; w|join(', '); w|join(d='-'); m|join(',', attribute='role'); m|join(',', 'n'); d.a|join(' '); s|list|length; d|list
w|sort; w|sort(true); w|sort(reverse=true); w|sort(case_sensitive=true); m|sort(attribute='n')|first; m|sort(attribute='role,n')
w|unique|list; w|unique(true)|list; m|unique(attribute='role')|list|length; w|min; w|max; w|max(case_sensitive=true); w|min(true)
m|max(attribute='n'); []|max; d|dictsort|map('first')|list; d|dictsort(true)|first; {'a': 2, 'b': 1}|dictsort(false, 'value')
{'a': 2, 'b': 1}|dictsort(by='value', reverse=true); d|items|first; nothing|items|list; w|reverse|list; s|reverse; s|first; s|last
d|last; []|first; [1, 2]|sum; m|sum(attribute='n'); m|sum('n', 10); [[1], [2]]|sum(start=[]); m|map(attribute='k.x', default='-')|list
m|map(attribute='role')|map('replace', 'u', 'U')|list; m|selectattr('k')|list|length; m|selectattr('role', 'equalto', 'user')|list|length
m|rejectattr('role', 'in', ['user'])|list; m|selectattr('n', '>', 1)|list|length; [0, 1, n]|select|list; w|reject('eq', 'a')|list
m|groupby('role')|map('first')|list; m|groupby('role', case_sensitive=true)|map(attribute='grouper')|list; w|batch(3)|list
w|batch(3, '-')|list; w|batch(linecount=3, fill_with='-')|list; w|slice(3)|list; w|slice(3, fill_with='-')|list
2.5|round; 3.5|round; 2.675|round(2); 2.1|round(0, 'ceil'); 2.19|round(precision=1, method='floor'); 7|round; -3|abs
'3'|int; '3.7'|int; 'x'|int; 'x'|int(5); 'ff'|int(base=16); n|int; ' 4 '|int; 3.9|int; 'x'|float; 'x'|float(1.5); '2'|float; n|float
n|string; d|string; '%s-%03d'|format('a', 1); '%(a)s'|format(a=1); 'a'|center(5); 'a'|center|length; s|wordcount
'foo bar baz qux'|truncate(9); 'foo bar baz qux'|truncate(9, true); 'foo bar baz qux'|truncate(11); 'foo bar baz qux'|truncate(11, false, '…', 0)
'foo bar baz'|truncate(length=7, end='', leeway=0); '<a href="x">\'&/'|e; '<'|escape|escape; '<'|e|forceescape; 'a b/é&'|urlencode
'<b>a</b>  b'|striptags; 1500|filesizeformat; range(1, 7, 2)|list; dict(a=1); namespace(a=1).a; 4 is divisibleby 2; 'a' is in w
'yes' if []|select; m|groupby('k.x', '-')|length; s is lower; 'A1' is upper; n|map('upper')|list
n is sameas none; 1 is sameas true; 'trim' is filter; 'odd' is test; raise_exception is callable; strftime_now('%Y')|length
"""

TEMPLATES = [
    "{% for x in w[::-1] %}\r\n  {% if x.startswith('a') %}\nx{% endif %}\r{% endfor %}\n",
    "{% set v = namespace(v=0) %}{% for i in range(9) %}{% set v.v = i %}{% break %}{% endfor %}{{ v.v }}",
    "{%- generation -%} generation {%- endgeneration %}!",
    ("{% for x in w if x != 'a' %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.cycle('x', 'y') }}{{ loop.previtem }}"
     "{{ loop.nextitem }}{{ loop.length }}{{ loop.last }} {% else %}none{% endfor %}"),
    "{% for k, v in d.items() %}{{ k }}={{ v }};{% endfor %}{% for x in nothing %}x{% else %}empty{% endfor %}",
    "{% set a = 1 %}{% for x in w %}{% set a = a + 1 %}{{ a }}{% endfor %}{{ a }}",
    "{% set a, b = 1, 2 %}{% set c %}<{{ a }}>{% endset %}{{ c + '<' }}{{ b }}{% filter upper %}x{% endfilter %}",
    "{% macro f(a, b=2) %}<{{ a }}{{ b }}{% endmacro %}{{ f(1) }}{{ f(b=3, a=n) + '<' }}{{ f is callable }}",
    "{% set j = joiner('|') %}{% for x in w %}{{ j() }}{{ x }}{% endfor %}",
    "{% set c = cycler('a', 'b') %}{{ c.next() }}{{ c.next() }}{{ c.next() }}",
    "a {#- b #}\n  {# c #}\n  {%+ if true %}d{% endif +%}\ne {% raw %}{{ f }}{% endraw %}\n\n",
]


def main() -> None:
    expressions = [part for line in EXPRESSIONS.strip().splitlines() for part in line.split("; ")]
    templates = ["{{ " + expression + " }}" for expression in expressions] + TEMPLATES
    for value in VALUES.split():
        tests = "".join("{{ 'T ' if x is T }}".replace("T", test) for test in TESTS.split())
        templates.append("{% set x = " + value + " %}" + tests)
    texts = {template: _compile_jinja_template(template).render(VARIABLES) for template in templates}
    expected = json.dumps({"variables": VARIABLES, "texts": texts}, indent=0, ensure_ascii=False)
    Path(__file__).with_name("expected.json").write_text(expected + "\n")


if __name__ == "__main__":
    main()
