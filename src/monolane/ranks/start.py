"""From one process to a leader whose followers have loaded their shards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from monolane.backends import load_backend
from monolane.backends.options import BackendOptions
from monolane.backends.protocol import Backend
from monolane.checkpoint.folder import Checkpoint
from monolane.errors import MonolaneError
from monolane.models.model import Model
from monolane.progress import Advance, Progress
from monolane.ranks.crew import Crew
from monolane.ranks.group import Meeting
from monolane.ranks.leader import KernelLeader, TorchLeader
from monolane.ranks.messages import Assignment
from monolane.ranks.processes import Child, Process
from monolane.ranks.torchrun import enlist


def lead(
    name: str,
    checkpoint: Checkpoint,
    model: Model,
    options: BackendOptions,
    progress: Progress,
    note: str | None,
    devices: Sequence[torch.device],
) -> Backend:
    """The checkpoint's files must be on the disk by now. No follower needs them once this has returned."""
    crew = Crew(_followers(len(devices)))
    try:
        with progress("Starting the ranks", None):
            crew.await_ready()
            meeting = Meeting.hosted(devices, direct=name != "torch")
            for process in crew.processes:
                assignment = Assignment(
                    rank=process.rank,
                    meeting=meeting,
                    checkpoint=checkpoint.for_another_process(),
                    model=model,
                    backend=name,
                    options=options,
                    threads=torch.get_num_threads(),
                )
                crew.send([process], assignment)
            group = crew.meet(meeting)
        own = load_backend(name, checkpoint, model, options, _checking(progress, crew), group, note)
        crew.await_ready()
        crew.loaded = True
        return TorchLeader(own, crew, group) if name == "torch" else KernelLeader(own, crew, group)
    except BaseException as error:
        try:
            if isinstance(error, Exception) and (crew.loss or not isinstance(error, MonolaneError)):
                raise crew.blame(error) from error
            raise
        finally:
            crew.close()


def _followers(ranks: int) -> Sequence[Process]:
    """Torchrun's exit when their model is closed, so they serve the first one alone."""
    waiting = enlist(ranks)
    processes = waiting[:]
    waiting.clear()
    try:
        while len(processes) < ranks - 1:
            processes.append(Child(1 + len(processes)))
    except OSError as error:
        Crew(processes).close()
        raise MonolaneError(f"cannot start the process of rank {1 + len(processes)}: {error}") from error
    return processes


def _checking(progress: Progress, crew: Crew) -> Progress:
    """A long load ends at its next step when a follower has failed."""

    @contextmanager
    def step(title: str, total_bytes: int | None) -> Iterator[Advance]:
        with progress(title, total_bytes) as advance:

            def checked(done_bytes: int) -> None:
                crew.check()
                advance(done_bytes)

            yield checked

    return step
