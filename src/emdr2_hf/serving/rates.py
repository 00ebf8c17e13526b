"""A limit on how often something may happen."""

import math
import time
from collections import deque
from collections.abc import Callable

_WINDOW_SECONDS = 60


class Rate:
    """So many turns in any minute, for `each` client and `overall`. It is for one thread."""

    def __init__(self, each: int, overall: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._each, self._overall, self._clock = each, overall, clock
        self._turns: deque[tuple[float, str]] = deque()

    def take_turn(self, client: str) -> int:
        """Returns 0 if the client may go ahead, and otherwise the seconds until it may."""
        now = self._clock()
        while self._turns and self._turns[0][0] <= now - _WINDOW_SECONDS:
            self._turns.popleft()
        own = [moment for moment, other in self._turns if other == client]
        if len(own) < self._each and len(self._turns) < self._overall:
            self._turns.append((now, client))
            return 0
        oldest = own[0] if len(own) >= self._each else self._turns[0][0]
        return max(1, math.ceil(oldest + _WINDOW_SECONDS - now))
