"""Harmony's grammar, where it differs from that of the formats with tags."""

import pytest

from monolane.text.grammar.structure import Structure
from monolane.text.parser import Thinking
from tests.support.harmony import ANALYSIS, FINAL, NEXT, header_of
from tests.text.grammar.rig import accepts, held_to, many_tools


@pytest.mark.slow
@pytest.mark.parametrize("header", [header_of("t1999"), " to=functions.t1999<|channel|>commentary json<|message|>"])
def test_one_of_2000_tools_is_held_to_its_own_schema(oss, header):
    structure = Structure(thinking=Thinking.POSSIBLE, tools=many_tools())
    assert accepts(oss, f'{ANALYSIS}Hm.{NEXT}{header}{{"line": 1999}}', structure)


def test_a_regex_holds_the_final_message_and_not_the_analysis(oss):
    verdicts = [
        accepts(oss, f"{ANALYSIS}Hm.{NEXT}{FINAL}{text}", held_to(Thinking.POSSIBLE, regex="a+")) for text in "ab"
    ]
    assert verdicts == [True, False]
