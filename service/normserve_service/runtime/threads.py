"""Thread pools for work that must stay off the event loop, and blocks or releases the GIL."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial


class ThreadPool:
    """A thread pool. Each type of work has a separate one, so that none queues behind another."""

    def __init__(self, name: str, thread_count: int) -> None:
        self._executor = ThreadPoolExecutor(thread_count, thread_name_prefix=f"normserve-{name}")

    def run[**Arguments, Result](
        self,
        function: Callable[Arguments, Result],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> asyncio.Future[Result]:
        call = partial(function, *args, **kwargs)
        return asyncio.get_running_loop().run_in_executor(self._executor, call)

    async def run_shielded[Result](self, function: Callable[[], Result]) -> Result:
        """Run `function`, and wait for it even if cancelled, since it uses the request's memory."""
        future = self.run(function)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            await asyncio.gather(future, return_exceptions=True)
            raise
        finally:
            del future  # Break the cycle of future, error, traceback and this frame.

    def close(self) -> None:
        # Do not wait: the shutdown timeout has passed, and a thread may be stuck on the store.
        self._executor.shutdown(wait=False, cancel_futures=True)
