"""How long to keep trying a server."""

import random
from dataclasses import dataclass

from tenacity import RetryCallState, Retrying, retry_if_exception_type

LONGEST_WAIT_S = 30
LONGEST_ASKED_WAIT_S = 300


class Failure(Exception):
    """A fault that may pass. `attempts` bounds the tries of one that is unlikely to."""

    def __init__(self, cause: str, *, wait_s: float = 0, attempts: int | None = None) -> None:
        super().__init__(cause)
        self.wait_s, self.attempts = wait_s, attempts


@dataclass(frozen=True, slots=True)
class Retries:
    """Waits double, with jitter so that workers do not all come back at once."""

    attempts: int = 7
    first_wait_s: float = 0.25
    timeout_s: float = 60

    def retrying(self) -> Retrying:
        """Calls a function until it raises no `Failure`, or else raises the last one."""
        return Retrying(
            retry=retry_if_exception_type(Failure), stop=self._stop, wait=self._wait, reraise=True
        )

    def _stop(self, state: RetryCallState) -> bool:
        return state.attempt_number >= min(self.attempts, _failure(state).attempts or self.attempts)

    def _wait(self, state: RetryCallState) -> float:
        backoff = min(self.first_wait_s * 2 ** (state.attempt_number - 1), LONGEST_WAIT_S)
        asked = min(_failure(state).wait_s, LONGEST_ASKED_WAIT_S)
        return asked + backoff * random.uniform(0.5, 1)


def _failure(state: RetryCallState) -> Failure:
    failure = state.outcome and state.outcome.exception()
    assert isinstance(failure, Failure)
    return failure
