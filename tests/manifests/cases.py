"""YAML and JSON with the values that they stand for. test_kubectl.py holds kubectl to them too."""

HEAD = "apiVersion: v1\nkind: Thing\nmetadata: {name: a}\n"
JSON = '{"apiVersion": "v1", "kind": "Thing", "metadata": {"name": "a"}, "v": %s}'

# The text after `v: `, and its value.
YAML_VALUES = [
    # C22
    ("0644", 420),
    ("yes", True),
    ("on", True),
    ("=", "="),
    # Numbers
    ("0o644", 420),
    ("089", 89),
    ("0x1F", 31),
    ("-0b11", -3),
    ("0b-1", -1),
    ("1_000", 1000),
    ("1e3", 1000),
    ("1.0", 1),
    ("1.10", 1.1),
    ("-0.0", 0),
    (".5", 0.5),
    (".5_0", 0.5),
    ("._5", "._5"),
    ("1e-7", 1e-7),
    ("1e999", "1e999"),
    ("1.2345678901234567e18", 1234567890123456800),
    ("9223372036854775807", 9223372036854775807),
    ("9223372036854775808", 9.223372036854775808e18),
    ("-9223372036854775808", -9223372036854775808),
    ("123456789012345678901234567890", 1.2345678901234568e29),
    ("0x1FFFFFFFFFFFFFFFF", "0x1FFFFFFFFFFFFFFFF"),
    ("9" * 5000, "9" * 5000),
    ("1\u0663", "1\u0663"),
    # Words
    ("y", True),
    ("Off", False),
    ("oFF", "oFF"),
    ("~", None),
    ("NULL", None),
    ("", None),
    ('"null"', "null"),
    ("'yes'", "yes"),
    ("12:30", "12:30"),
    ("1.2.3", "1.2.3"),
    ("2001-01-01", "2001-01-01"),
    ("2001-01-01T10:00:00.10Z", "2001-01-01T10:00:00.10Z"),
    ("<<", "<<"),
    # Tags
    ("!!str 0644", "0644"),
    ("!!str", ""),
    ('!!int "12"', 12),
    ("!!float 1", 1),
    ("!!bool yes", True),
    ('!!null ""', None),
    ("!!timestamp 2001-01-01", "2001-01-01"),
    ("!!binary aGk=", "hi"),
    ("!!binary |\n  aG\n  k=", "hi"),
    ("!!binary 4oI=", "\ufffd\ufffd"),
    ("! 12", "12"),
    ("!Ref 12", "12"),
    ("!!set {a, b}", {"a": None, "b": None}),
    # Keys
    ("{on: a, 3: b, 0x10: c, n: d}", {"true": "a", "3": "b", "16": "c", "false": "d"}),
    ("{1.0: a, 1e6: b, 1e-5: c, 0.1: d}", {"1": "a", "1e+06": "b", "1e-05": "c", "0.1": "d"}),
    ("{3.14159265358: a, -1e40: b, .nan: c}", {"3.1415927": "a", "-.inf": "b", ".nan": "c"}),
    ("{a: {b: 1}, a: {c: 2}}", {"a": {"c": 2}}),
    # Anchors and merges
    ("[&a 1, &a 2, *a]", [1, 2, 2]),
    ("[&a 0644, {*a : b}]", [420, {"420": "b"}]),
    ("[&m {a: 1, b: 1}, {<<: *m, b: 2}]", [{"a": 1, "b": 1}, {"a": 1, "b": 2}]),
    ("{a: 2, <<: {a: 1}}", {"a": 1}),
    ("{<<: [{a: 1}, {a: 2, b: 2}]}", {"a": 1, "b": 2}),
    ("{<<: {a: 1}, <<: {b: 2}}", {"a": 1, "b": 2}),
    ('{"<<": {a: 1}}', {"<<": {"a": 1}}),
    ("{!!merge <<: {a: 1}}", {"a": 1}),
    # Syntax that libyaml alone rejects, beside look-alikes that must not change
    (r"""["it\'s", 'a\', b\'c, "\\'", "\\\'"]""", ["it's", "a\\", "b\\'c", "\\'", "\\'"]),
    ("[chown, 1000:, 'a:,', {b: 'c:}'}, d:]", ["chown", "1000:", "a:,", {"b": "c:}"}, "d:"]),
    ("|\n  \\' a:]", "\\' a:]\n"),
    # Text
    ("|+\n  a\n", "a\n\n"),
    (">-\n  a\n  b", "a b"),
    ("caf\xe9 \U0001f600", "caf\xe9 \U0001f600"),
    ("|\n  echo ${HOME} $(id) {{ x }}", "echo ${HOME} $(id) {{ x }}\n"),
]

JSON_VALUES = [
    ("1.0", 1),
    ("1e3", 1000),
    ("-0.0", 0),
    ("0.5", 0.5),
    ("9007199254740993", 9007199254740993),
    ("18446744073709551615", 1.8446744073709552e19),
    ("1" + "0" * 30, 1e30),
    (r'"\ud83d\ude00"', "\U0001f600"),
    (r'{"\ud83d": "\ude00"}', {"\ufffd": "\ufffd"}),
    (r'"\/\u0000"', "/\0"),
    ('"\x7f"', "\x7f"),
    ('{"a": {"b": 1}, "a": {"c": 1}}', {"a": {"c": 1}}),
    ('{"<<": {"a": 1}}', {"<<": {"a": 1}}),
    ('{\n\t"a":\t[\n\t\t1\n\t]\n}', {"a": [1]}),
    (f'{{"{"k" * 2000}": 1}}', {"k" * 2000: 1}),
]

# A whole stream, and the `v` of each of its objects.
STREAMS = [
    (f"{HEAD}v: 1\n--- # note\n{HEAD}v: 2\n---#note\n{HEAD}v: 3\n", [1, 2, 3]),
    (f"---\n---\nnull\n---\n{HEAD}v: 1\n...\n---\n# only a comment\n---", [1]),
    (f"\ufeff{HEAD}v: 1\n---\r\n\ufeff{HEAD}v: 2\n", [1, 2]),
    (f"{HEAD}v: |\n  last", ["last\n"]),
    (f'{HEAD}v: 1\n---\n{HEAD}v: "\\\'"\n---\n{HEAD}v: 3', [1, "'", 3]),
    (f"{JSON % 1}{JSON % 2}\n{JSON % 3}", [1, 2, 3]),
    (f"{JSON % 1}\n---\n{JSON % 2}\n---\n{HEAD}v: yes", [1, 2, True]),
    (JSON % "[0644, yes,]", [[420, True]]),
    ("{apiVersion: v1, kind: Thing, metadata: {name: a}, v: on}", [True]),
    (f"kind: List\nitems: [{JSON % 1}, {JSON % 2}]", [1, 2]),
    ("apiVersion: v1\nkind: ThingList\nitems: [{metadata: {name: a}, v: 1}]", [1]),
    (f"apiVersion: v1\nkind: List\nitems:\n---\n{HEAD}v: 1", [1]),
    (f"{HEAD}items: [{JSON % 1}]", [1]),
    ("kind: List\nitems: [" + JSON % '1, "items": 2' + "]", [1]),
]

# Text after `v: ` that both refuse.
REFUSED_VALUES = [
    ".inf",
    "-.INF",
    ".nan",
    "!!int a",
    "!!bool 1",
    "!!null a",
    "!!timestamp 12",
    "!!binary aGk",
    "{~: 1}",
    "{18446744073709551615: 1}",
    "{[a]: 1}",
    "[&a [], {*a : 1}]",
    "{<<: 1}",
    "{<<: [[]]}",
    "&a [*a]",
    f"&a 1\n---\n{HEAD}v: *a",
    r'"\ud83d\ude00"',
    r'"\d"',
]


def short(value):
    """A test id."""
    return ascii(value)[:40]
