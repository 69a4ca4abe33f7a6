"""Sessions that were signed out before their cookies expire."""

from time import time

from normserve_service.store.database import Query

# A replica whose clock is behind still accepts a cookie that has expired by this clock.
_MAX_CLOCK_SKEW_SECONDS = 3600


class EndedSessionTable:
    def __init__(self, query: Query) -> None:
        self._query = query

    def contains(self, session_id: str) -> bool:
        return bool(self._query("SELECT 1 FROM ended_sessions WHERE id = ?", session_id))

    def add(self, session_id: str, expires_at: int) -> None:
        cutoff_time = int(time()) - _MAX_CLOCK_SKEW_SECONDS
        self._query("DELETE FROM ended_sessions WHERE expires < ?", cutoff_time)
        sql = "INSERT INTO ended_sessions VALUES (?, ?) ON CONFLICT (id) DO NOTHING"
        self._query(sql, session_id, expires_at)
