"""Traces and prompts, as people save them."""

import json
import re

import pytest

from baton.bench.options import BenchOptions
from baton.bench.prompts import Prompt, read_prompts
from baton.bench.traces import Arrival, Shape, read_trace
from baton.bench.workloads import build_workloads
from baton.errors import SetupError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
AZURE = f"{HEADER}\n2024-03-14 23:59:58.5000000,1200,7\n2024-03-15 00:00:01.0000000,40,300\n"
ARRIVALS = [Arrival(0, Shape(1200), 7), Arrival(2.5, Shape(40), 300)]
MOONCAKE = (
    '{"timestamp": 1000, "input_length": 1100, "output_length": 20, "hash_ids": [0, 1, 2]}\n'
    '{"timestamp": 3000, "input_length": 1030, "output_length": 4, "hash_ids": [0, 1, 3]}\n'
)
SAVINGS = {
    "clean": lambda text: text.encode(),
    "byte order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "markdown fence": lambda text: f"```text\n{text}```\n".encode(),
    "dashes": lambda text: text.replace("_", "-").encode(),
}


@pytest.fixture
def save(tmp_path):
    def write(content, name="file.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("saved", SAVINGS.values(), ids=SAVINGS)
def test_every_way_of_saving_gives_the_same_requests(save, saved):
    assert read_trace(save(saved(AZURE))) == ARRIVALS
    assert read_trace(save(saved(MOONCAKE))) == [
        Arrival(0, Shape(1100, ((0, 512), (1, 512), (2, 76))), 20),
        Arrival(2, Shape(1030, ((0, 512), (1, 512), (3, 6))), 4),
    ]
    prompts = '{"prompt": "Café?", "output_tokens": 9}\n{"Question": "Why?"}\n'
    assert read_prompts(save(saved(prompts))) == [Prompt("Café?", 9), Prompt("Why?")]


@pytest.mark.parametrize(
    "content",
    [
        AZURE.lower(),
        AZURE.replace("ContextTokens", "context-tokens"),
        AZURE.replace(",", ";"),
        AZURE.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        AZURE.replace(",", "\t"),
        AZURE.replace("1200", '"1,200"'),
        f"A day of traffic\n,,\n{AZURE},,\n",
        AZURE.replace("2024-03-15", f"{HEADER}\n2024-03-15"),
    ],
)
def test_a_spreadsheets_export_gives_the_same_requests(save, content):
    assert read_trace(save(content)) == ARRIVALS


@pytest.mark.parametrize(
    "count",
    ["1.2E+03", "1.200e3", "1,2E+03", "12000E-1", "1200.0", "1200.000", "1,200.00", "1.200,0"],
)
def test_a_whole_count_is_read_in_any_spelling(save, count):
    assert read_trace(save(AZURE.replace("1200", f'"{count}"'))) == ARRIVALS
    prompts = save(json.dumps({"prompt": "a", "max_tokens": count}))
    assert read_prompts(prompts) == [Prompt("a", 1200)]


@pytest.mark.parametrize("count", ["1.1E+03", "1100.000", '"1.1E+03"'])
def test_json_may_spell_counts_and_ids_with_an_exponent(save, count):
    spelled = MOONCAKE.replace("1100", count).replace("[0, 1, 2]", '[0.0, "1.0E+00", 2e0]')
    assert read_trace(save(spelled)) == read_trace(save(MOONCAKE))


def test_a_column_of_round_thousands_is_read_as_thousands(save):
    trace = save(AZURE.replace("1200", '"1,000"').replace(",40,", ',"2,000",'))
    assert [arrival.prompt.length for arrival in read_trace(trace)] == [1000, 2000]


@pytest.mark.parametrize(("other", "lengths"), [("1200.000", [1200, 40]), ("1.200", [1200, 40000])])
def test_the_column_decides_between_decimals_and_thousands(save, other, lengths):
    trace = save(AZURE.replace("1200", other).replace(",40,", ",40.000,"))
    assert [arrival.prompt.length for arrival in read_trace(trace)] == lengths


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            AZURE.replace("1200", "1.2005E+03"),
            "line 2: ContextTokens is '1.2005E+03', which is not",
        ),
        (AZURE.replace(",300", ",2.5"), "line 3: GeneratedTokens is '2.5', which is not a whole"),
        (AZURE.replace("1200", "1E-999999999"), "'1E-999999999', which is not a whole number"),
        (AZURE.replace("1200", "1E+999"), "line 2: ContextTokens is '1E+999', which is too many"),
        (AZURE.replace("1200", "1E+" + "9" * 30), "which is not a number of tokens"),
        (AZURE.replace("1200", "1.234").replace(",40,", ",40.0,"), "'1.234', which is not a whole"),
        (AZURE.replace(",7", ",7.000").replace("300", "300.000"), "could be 7 or 7000"),
        (MOONCAKE.replace("1030", "1E+999"), "line 2: input_length is '1E+999', which is too many"),
        (MOONCAKE.replace("1030", "1.031"), "line 2: input_length is 1.031, which is not a whole"),
        (MOONCAKE.replace("1030", "true"), "line 2: input_length is True, which is not a number"),
        (MOONCAKE.replace("3]", "1.2E+18]"), "line 2: hash_ids is [0, 1, 1.2e+18]"),
    ],
)
def test_a_count_that_is_not_whole_or_is_absurd_is_refused_with_its_cell(save, content, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        read_trace(save(content))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("2024-03-14T23:59:58.5Z", "2024-03-15T01:00:01+01:00"),
        ("3/14/2024 11:59:58.5 PM", "3/15/2024 12:00:01 AM"),
        ("30/04/2024 23:59:58.5", "01/05/2024 00:00:01"),
        ("01.02.2024 23:59:58.5", "02.02.2024 00:00:01"),
        ("2024/03/01 23:59:58.5", "2024/03/02 00:00:01"),
        ("14 Mar 2024 23:59:58.5", "15 Mar 2024 00:00:01"),
    ],
)
def test_dates_are_read_in_other_spellings(save, first, second):
    assert read_trace(save(f"{HEADER}\n{first},1200,7\n{second},40,300\n")) == ARRIVALS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "has no requests"),
        ("a,b\n1,2\n", "line 1: expected JSON Lines, or a CSV header"),
        (b"\x1f\x8b\x08\x00", "is not text"),
        (AZURE.replace(",40,", ",-40,"), "line 3: ContextTokens is '-40'"),
        (AZURE.replace(",300", ""), "line 3: it has no GeneratedTokens"),
        (AZURE.replace("1200", "1,200"), "line 2: it has 4 cells"),
        (AZURE.replace("2024-03-15 00:00:01.0000000", "soon"), "line 3: the timestamp 'soon'"),
        (f"{HEADER}\n59:58.5,1,1\n", "line 2: the timestamp '59:58.5' is not a date"),
        (f"{HEADER}\n1/2/2024 9:00,1,1\n1/3/2024 9:00,1,1\n", "line 3: 1/3/2024 could have its"),
        (f"{HEADER}\n45000.5,1,1\n", "line 2: the timestamp 45000.5 has no unit"),
        (MOONCAKE.replace("1000", '"n/a"'), "line 1: the timestamp 'n/a' is not a number"),
        (MOONCAKE + "\n{oops\n", "line 4: not JSON"),
        (MOONCAKE.replace("1030", "100"), "line 2: 3 hash_ids of 512 tokens are too many"),
        (MOONCAKE.replace("[0, 1, 3]", "7"), "line 2: hash_ids is 7"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(save, content, message):
    with pytest.raises(SetupError, match=message):
        read_trace(save(content))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a"}\n{"answer": "b"}\n', "line 2: it has no prompt"),
        ('{"prompt": 5}\n', "line 1: the prompt is neither text nor"),
        ('{"prompt": "é"}\n'.encode("latin-1"), "line 1: it is not UTF-8"),
        ('{"prompt": "\\ud83d"}\n', "line 1: the prompt holds half of a character"),
        ('[\n{"prompt": "a"}\n]\n', "line 1: a JSON array starts here"),
        ('"a"\n', "line 1: expected JSON Lines"),
    ],
)
def test_bad_prompts_are_refused_with_their_line_and_cause(save, content, message):
    with pytest.raises(SetupError, match=message):
        read_prompts(save(content))


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (AZURE, {"timed_trace_sec_multiplier": 0.1}, "does not go with dates. Use --time-scale"),
        (AZURE, {"timed_trace_chunk_hash_size": 16}, "a trace that has no hash_ids"),
        ('{"prompt": "a"}', {"vocab_size": 99}, "--vocab-size does not go with a file of prompts"),
    ],
)
def test_a_flag_that_the_file_would_ignore_is_refused(save, content, flags, message):
    with pytest.raises(SetupError, match=message):
        build_workloads(BenchOptions(dataset_path=save(content), **flags))


def test_a_prompt_that_would_fill_the_clients_memory_is_refused(save):
    with pytest.raises(SetupError, match=r"1,200,000,000 tokens\. Lower --length-scale"):
        build_workloads(BenchOptions(dataset_path=save(AZURE), length_scale=1e6))


def test_messages_are_read_in_any_letter_case(save):
    path = save(json.dumps({"MESSAGES": [{"Role": "User", "Content": "Hi"}]}))
    assert read_prompts(path) == [Prompt([{"role": "user", "content": "Hi"}])]


def test_a_trace_is_played_in_order_of_time_and_cut_at_the_limit(save):
    path = save("".join(reversed(MOONCAKE.splitlines(keepends=True))) + "{oops")
    assert [(a.at_s, a.output_len) for a in read_trace(path, limit=2)] == [(0, 20), (2, 4)]


def test_scaling_keeps_the_shared_part_of_prompts(save):
    arrivals = read_trace(save(MOONCAKE), time_scale=3, length_scale=0.25)
    assert [(a.at_s, a.output_len) for a in arrivals] == [(0, 5), (6, 1)]
    one, two = (a.prompt.tokens(range(10**9), "salt", str(a.at_s)) for a in arrivals)
    assert (len(one), len(two)) == (275, 258)
    assert one[:256] == two[:256]
    assert one[256] != two[256]
