import pickle
import random
from array import array

from monolane.jobs import Job
from monolane.ranks.messages import Histories
from monolane.sampling import Sampling


def job(tokens, seed=0):
    return Job(tokens=array("i", tokens), prompt_tokens=3, pages=[[0]], max_tokens=1, sampling=Sampling(seed=seed))


def test_a_restart_sends_only_the_new_tokens():
    histories, tokens = Histories(), list(range(128_000))
    assert len(pickle.dumps(histories.pack(job(tokens)))) > 500_000
    assert len(pickle.dumps(histories.pack(job([*tokens, 1, 2, 3])))) < 1000


def test_jobs_arrive_whole_whatever_grows_shrinks_collides_or_is_forgotten():
    draw, leader, follower = random.Random(0), Histories(), Histories()
    sequences = [[draw.randrange(3) for _ in range(3)] for _ in range(200)]
    for _ in range(3000):
        number = draw.randrange(len(sequences))
        sequences[number] += [draw.randrange(3)]
        sent = job(sequences[number][: draw.choice([3, None, None])], seed=number // 2)
        assert follower.unpack(pickle.loads(pickle.dumps(leader.pack(sent)))) == sent
