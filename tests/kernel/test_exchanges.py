import pytest

from benchmarks.exchanges import exchange_us
from benchmarks.lanes import token_times
from monolane.checkpoint.folder import Checkpoint
from monolane.models import describe
from tests.support.checkpoints import write_checkpoint
from tests.support.kernel import BACKENDS, open_machine


@pytest.mark.parametrize("machine", BACKENDS)
@pytest.mark.parametrize("ranks", [1, 8])
def test_the_benchmark_times_exchanges_that_deliver_what_was_sent(ranks, machine, tmp_path):
    """An SM's rows do not fill its last warp."""
    model = describe(Checkpoint.open(write_checkpoint(tmp_path, hidden_size=80, num_attention_heads=8, head_dim=16)))
    rounds = 40 if machine == "sim" else 10_000
    times = exchange_us(open_machine(machine, sms=8), model, ranks, rounds, repeats=1, stream_bytes=1 << 20)
    assert times["under_the_stream_us"] > 0


@pytest.mark.gpu
def test_the_benchmark_of_lanes_finds_the_wait_for_other_ranks(tmp_path):
    checkpoint = Checkpoint.open(write_checkpoint(tmp_path, num_attention_heads=8, head_dim=16))
    times = token_times(open_machine("cuda"), checkpoint, ranks=8, context=16, tokens=8)
    assert 0 < times["wait_for_shards_us"] < times["token_us"]
