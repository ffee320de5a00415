"""Answers under a grammar's masks, with no model."""

import functools
from contextlib import closing

import numpy as np

from monolane.errors import RequestError
from monolane.sampling import StructuredOutputsParams
from monolane.text.answer import Answer
from monolane.text.grammar.compiler import Grammars
from monolane.text.grammar.structure import Structure
from monolane.text.parser import TagParser
from monolane.text.tools import Tool

PADDING = 45
# A schema within every limit on size, which takes minutes to compile.
ENDLESS = {"anyOf": [{"patternProperties": {f"^x{i}_{j}_.*$": {} for j in range(500)}} for i in range(20)]}


@functools.cache
def grammars(tokenizer):
    return Grammars(tokenizer, len(tokenizer) + PADDING, tokenizer.eos_ids | {0})


def held_to(thinking=Structure.thinking, **content):
    return Structure(thinking=thinking, content=StructuredOutputsParams(**content))


def many_tools():
    """As many as are permitted. Each requires its own number."""
    properties = [{"line": {"const": i}, "path": {"type": "string"}} for i in range(2000)]
    return [
        Tool(name=f"t{i}", parameters={"properties": own, "required": ["line"]}) for i, own in enumerate(properties)
    ]


def compiled(tokenizer, structure):
    """For a `with` block."""
    constraint = grammars(tokenizer).constraint(structure)
    constraint.compiled.result()
    return closing(constraint)


def allowed(constraint):
    return np.flatnonzero(np.unpackbits(constraint.mask().view(np.uint8), bitorder="little"))


def wander(tokenizer, structure, seed, most_tokens=3000, favourites=()):
    """The parts of an answer of random allowed tokens, or None if it is too long.

    The last token of the vocabulary is favoured, so that reasoning ends, and so are the `favourites`.
    """
    rng, eos_ids = np.random.default_rng(seed), tokenizer.eos_ids | {0}
    parser = TagParser(tokenizer.controls.ids, structure.thinking, structure.call_format, structure.tools)
    answer = Answer(tokenizer, parser)
    with compiled(tokenizer, structure) as constraint:
        for _ in range(most_tokens):
            ids = allowed(constraint)
            assert ids[-1] < len(tokenizer)
            words = constraint.mask()
            if rng.random() < 0.7 and (liked := [i for i in favourites if int(words[i // 32]) >> i % 32 & 1]):
                ids = liked
            token_id = int(ids[-1] if rng.random() < 0.2 else rng.choice(ids))
            if token_id in eos_ids:
                answer.finish(by_model=True)
                assert not parser.cut_off
                return answer.take()
            constraint.accept(token_id)
            answer.feed(token_id)
    return None


def accepts(tokenizer, text, structure):
    with compiled(tokenizer, structure) as constraint:
        try:
            for token_id in tokenizer.encode_shielded(text):
                constraint.accept(token_id)
                constraint.mask()
        except RequestError as error:
            if "the answer left" not in str(error):
                raise
            return False
        return set(allowed(constraint)) >= tokenizer.eos_ids
