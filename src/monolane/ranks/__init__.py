"""Tensor parallelism's processes, one for each rank. Rank 0 leads: it has the engine, and the others repeat its calls.

Each follower has a socket connection to the leader, for commands and for reports of failure. It is apart from
torch.distributed because it may idle for ever, and because it closes when either process ends, however that happens.
"""
