"""Starts a worker process for each structured answer, and decides whose grammar compiles when."""

import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import closing
from typing import TYPE_CHECKING

from monolane.errors import MonolaneError, RequestError, one_line
from monolane.text.grammar.constraint import GrammarConstraint, OutOfTimeError
from monolane.text.grammar.in_process import InProcessConstraint
from monolane.text.grammar.matcher import Matcher
from monolane.text.grammar.structure import Structure
from monolane.text.grammar.worker import Order, Vocabulary, reply_bytes
from monolane.text.harmony.tokens import speaks_harmony
from monolane.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

AnyConstraint = GrammarConstraint | InProcessConstraint

MAX_STEP_S = 5.0  # of CPU time, to compile a grammar or to make one mask
MAX_MEMORY_BYTES = 1 << 30  # of one answer's worker
# An ordinary grammar compiles in milliseconds. One that takes longer than this starts again in a queue of its own, so
# that the ordinary ones never wait for it. Each queue compiles so many at a time, which bounds their memory.
_QUICK_S = 0.5
_QUICK_COMPILES, _SLOW_COMPILES = 8, 2
_CANCEL_POLL_S = 0.05
_ENTRY = (
    "import socket, sys; from monolane.text.grammar.worker import main; main(socket.socket(fileno=int(sys.argv[1])))"
)


class Grammars:
    """Makes the constraints of one model. Any thread may call it."""

    def __init__(self, tokenizer: Tokenizer, vocab: int, eos_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._vocab = vocab
        self._size = max(vocab, len(tokenizer))
        self._eos_ids = eos_ids
        self._quick_places = threading.Semaphore(_QUICK_COMPILES)
        self._slow_places = threading.Semaphore(_SLOW_COMPILES)
        self._server: _ForkServer | None = None
        self._own_tokenizer: LLTokenizer | None = None  # only where there is no fork server
        self._closed = False
        self._lock = threading.Lock()

    def constraint(self, structure: Structure) -> AnyConstraint:
        """Starts to compile the grammar. The first call also prepares the tokenizer, which takes a second or two."""
        if not self._eos_ids:
            raise RequestError("this model names no EOS token, so a structured answer could not end")
        forks = hasattr(os, "fork")
        constraint = (
            GrammarConstraint(self._vocab, reply_bytes(self._size)) if forks else InProcessConstraint(self._vocab)
        )
        arguments = (constraint, structure.checked())
        threading.Thread(target=self._compile, args=arguments, name="monolane-grammar", daemon=True).start()
        return constraint

    def check(self, structure: Structure) -> None:
        """Compiles the grammar, only to see whether it is refused."""
        with closing(self.constraint(structure)) as constraint:
            constraint.compiled.result()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._server:
                self._server.end()

    def _compile(self, constraint: AnyConstraint, structure: Structure) -> None:
        try:
            if isinstance(constraint, InProcessConstraint):
                with self._quick_places:
                    constraint.begin(self._own_matcher(structure))
            else:
                self._compile_in_worker(constraint, structure)
            if constraint.closed:
                raise MonolaneError("the request was cancelled")
        except MonolaneError as error:
            constraint.close()
            constraint.compiled.set_exception(self._outage() or error)
        except BaseException as error:  # no room for a process or a socket, say, or a panic of llguidance's
            constraint.close()
            constraint.compiled.set_exception(MonolaneError(f"no grammar can be compiled: {one_line(str(error))}"))
        else:
            constraint.compiled.set_result(None)

    def _own_matcher(self, structure: Structure) -> Matcher:
        with self._lock:
            if self._own_tokenizer is None:
                self._own_tokenizer = self._vocabulary().tokenizer()
        return Matcher(self._own_tokenizer, structure, self._tokenizer.controls.ids, speaks_harmony(self._tokenizer))

    def _compile_in_worker(self, constraint: GrammarConstraint, structure: Structure) -> None:
        try:
            self._attempt(constraint, structure, self._quick_places, _QUICK_S)
        except OutOfTimeError:
            self._attempt(constraint, structure, self._slow_places, MAX_STEP_S)

    def _attempt(
        self, constraint: GrammarConstraint, structure: Structure, places: threading.Semaphore, limit_s: float
    ) -> None:
        order = Order(structure=structure, compile_s=limit_s, step_s=MAX_STEP_S, memory_bytes=MAX_MEMORY_BYTES)
        while not constraint.closed:
            if places.acquire(timeout=_CANCEL_POLL_S):
                try:
                    constraint.begin(self._connect(), order)
                finally:
                    places.release()
                break

    def _connect(self) -> socket.socket:
        with self._lock:
            if self._closed:
                raise MonolaneError("the engine was closed")
            if self._server is None or self._server.process.poll() is not None:
                self._server = _ForkServer(self._vocabulary())
            return self._server.fork()

    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(
            tokenizer_json=self._tokenizer.backend.to_str(),
            size=self._size,
            used=self._tokenizer.vocab_limit(self._eos_ids),
            eos_ids=sorted(self._eos_ids),
            control_ids=dict(self._tokenizer.controls.ids),
            harmony=speaks_harmony(self._tokenizer),
        )

    def _outage(self) -> MonolaneError | None:
        """Why a worker was lost, if that was no fault of its grammar."""
        if self._closed:
            return MonolaneError("the engine was closed")
        if self._server and (status := self._server.process.poll()) is not None:
            return MonolaneError(f"the process that compiles grammars ended with status {status}; try again")
        return None


class _ForkServer:
    """The process that forks the workers. It is started as a program, so the user's script is not run again."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._control, theirs = _socket_pair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _ENTRY, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "TOKENIZERS_PARALLELISM": "false"},
                process_group=0,  # Ctrl-C is for the user's program, which may well go on
            )
        self.end = weakref.finalize(self, _end, self.process, self._control, os.getpid())
        assert self.process.stdin is not None
        with self.process.stdin as pipe:
            pickle.dump(vocabulary, pipe)

    def fork(self) -> socket.socket:
        """The line to a new worker."""
        ours, theirs = _socket_pair()
        with theirs:
            socket.send_fds(self._control, [b"w"], [theirs.fileno()])
        return ours


def _end(process: "subprocess.Popen[bytes]", control: socket.socket, owner_pid: int) -> None:
    control.close()
    if os.getpid() == owner_pid:  # a fork of the user's program must leave its parent's workers alone
        process.kill()
        process.wait()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setblocking(True)  # whatever default timeout the program has set
    return ends
