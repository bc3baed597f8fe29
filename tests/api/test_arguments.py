import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.api.arguments import read_arguments, repair_escapes

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
texts = st.text('ab\\"/nu12kp\n é')
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
)
mappings = st.dictionaries(texts, values, max_size=3)


@pytest.mark.parametrize(
    ("given_", "meant"),
    [
        (r'{"path": "C:\keys\pem"}', {"path": r"C:\keys\pem"}),
        (r'{"x": "\u12 and \u00e9"}', {"x": r"\u12 and é"}),
        (r'{"x": "\\k \k"}', {"x": r"\k \k"}),
        ('{"x": "two\nlines"}', {"x": "two\nlines"}),
        (r'{"x": "\ud83d"}', {"x": "\ufffd"}),
        (json.dumps('{"x": 1}'), {"x": 1}),
        ({"x": 1}, {"x": 1}),
        ("", {}),
        (" null ", {}),
        ("[1, 2]", {"_raw": "[1, 2]"}),
        ([1, 2], {"_raw": "[1, 2]"}),
        ('{"x": "cut o', {"_raw": '{"x": "cut o'}),
        ('{"x": NaN}', {"_raw": '{"x": NaN}'}),
        ('{"x":' * 5000, {"_raw": '{"x":' * 5000}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_arguments_are_read_as_they_were_meant(given_, meant):
    assert read_arguments(given_) == meant


@seeded
@given(mappings, st.booleans())
def test_valid_json_is_left_untouched(mapping, ascii_only):
    text = json.dumps(mapping, ensure_ascii=ascii_only)
    assert repair_escapes(text) == text
    assert read_arguments(text) == mapping


@seeded
@given(mappings, st.integers(0, 99), st.sampled_from(["", "\\", '"', "\\u1", "}"]), st.booleans())
def test_damaged_json_gives_a_mapping_that_is_accepted_back(mapping, at, junk, truncate):
    text = json.dumps(mapping)
    at %= len(text)
    read = read_arguments(text[:at] + junk + ("" if truncate else text[at:]))
    assert isinstance(read, dict)
    assert read_arguments(json.dumps(read)) == read
