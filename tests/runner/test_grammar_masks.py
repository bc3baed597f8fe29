"""Which thread computes a grammar's masks, and in which order."""

import threading

import pytest

from baton.runner.grammars import MASKS_PER_STEP_S, CompiledGrammar, Grammars


class Matcher:
    """Stands in for llguidance's, and records each mask as its name."""

    def __init__(self, name, log, gate):
        self.name, self.log, self.gate = name, log, gate

    def deep_copy(self):
        return self

    def consume_tokens(self, tokens):
        pass

    def compute_bitmask(self):
        self.gate.wait()
        self.log.append(self.name)
        return b"mask"

    def is_error(self):
        return False


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def test_the_many_choices_of_a_slow_grammar_take_turns_with_another_grammar(gate):
    grammars, log = Grammars(), []
    for name in ("crowd", "lone"):
        grammars.compiled[name] = CompiledGrammar(Matcher(name, log, gate), b"", MASKS_PER_STEP_S)
    states = [grammars.start(name, 0) for name in ["crowd"] * 40 + ["lone"]]
    assert [grammars.next_mask(state, [1]) for state in states] == [None] * 41
    gate.set()
    while states:
        grammars.begin_step()
        states = [state for state in states if not grammars.next_mask(state, [1])]
        grammars.await_any(states)
    assert log == ["crowd", "lone", *["crowd"] * 39]
