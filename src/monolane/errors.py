"""The errors that Monolane raises on purpose. Each message names its cause in one line."""


class MonolaneError(Exception):
    """Anything that Monolane refuses or fails to do."""


class RequestError(MonolaneError):
    """The request is at fault. The engine goes on serving."""


class ContextOverflowError(RequestError):
    """The prompt leaves no room for an answer."""

    def __init__(self, prompt_tokens: int, limit_tokens: int) -> None:
        super().__init__(f"the prompt has {prompt_tokens} tokens, but the context holds {limit_tokens} with the answer")
        self.prompt_tokens = prompt_tokens
        self.limit_tokens = limit_tokens

    def __reduce__(self) -> tuple[type["ContextOverflowError"], tuple[int, int]]:
        """A pool of processes waits for ever for a worker's error that it cannot unpickle."""
        return type(self), (self.prompt_tokens, self.limit_tokens)


class BusyError(MonolaneError):
    """The queue is full. The same request may pass later."""


class DeviceLostError(MonolaneError):
    """The kernel faulted and took the GPU context with it. Only a new process can use the GPU again."""


def one_line(error: Exception | str) -> str:
    """Another library's message, which may quote a whole prompt and its lone surrogates, made to fit one of ours."""
    return " ".join(str(error)[:400].split()).encode(errors="replace").decode() or type(error).__name__
