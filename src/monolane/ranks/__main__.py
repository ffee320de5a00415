"""A follower that the leader has started. Its arguments are the descriptor of its connection, and the leader's pid."""

import sys
from multiprocessing.connection import Connection

from monolane.ranks.follower import follow

if __name__ == "__main__":
    follow(Connection(int(sys.argv[1])), int(sys.argv[2]))
