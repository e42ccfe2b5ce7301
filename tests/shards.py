"""Threads as the shards of a fit."""

from collections import defaultdict
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from queue import SimpleQueue

from gpuensemble.distributed.allreduce import RingCommunicator


class QueueLinks:
    def __init__(self, rank, queues):
        self.rank, self.queues, self.sent = rank, queues, defaultdict(int)

    def send(self, rank, message):
        self.sent["messages"] += 1
        self.sent["bytes"] += message.nbytes
        self.queues[self.rank][rank].put(message)

    def receive(self, rank):
        message = self.queues[rank][self.rank].get(timeout=120)
        if message is None:
            raise ConnectionError("another shard failed")
        return message


def side_by_side(function, size):
    """The results of `function(peers)` on that many threads."""
    queues = [[SimpleQueue() for _ in range(size)] for _ in range(size)]
    rings = [RingCommunicator(rank, size, QueueLinks(rank, queues)) for rank in range(size)]
    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(function, circle) for circle in rings]
        done, _ = wait(futures, return_when=FIRST_EXCEPTION)
        for line in queues:
            for queue in line:
                queue.put(None)
        for future in done:
            future.result()
        return [future.result() for future in futures]
