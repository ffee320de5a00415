from monolane.backends.protocol import Token
from monolane.engine import Engine
from monolane.llm.events import Tokens
from monolane.server.metrics import Metrics
from tests.engine.rig import Ledger


def test_drafts_count_as_their_tokens_come():
    metrics = Metrics(Engine(Ledger()), "m", 64)
    metrics.observe(Tokens([Token(1, drafted=7), Token(2, accepted=True), Token(3, accepted=True)]))
    metrics.observe(Tokens([Token(4, drafted=2)]))
    counts = (f"monolane_{name}_tokens_total {n}.0" for name, n in (("generated", 4), ("drafted", 9), ("accepted", 2)))
    assert set(counts) <= set(metrics.exposition().decode().splitlines())
