"""A forked `normserve` command whose drift recorder runs short rounds.

The child process imports this module, so it must not import pytest or `tests.support`.
"""

from functools import partial

from normserve.drift import sampler
from normserve_service import service
from tests.forking import ForkedCommand

ROUND_SECONDS = 0.05


class ShortRoundCommand(ForkedCommand):
    def run(self):
        service.DriftRecorder = partial(service.DriftRecorder, round_seconds=ROUND_SECONDS)
        # Every round is charged to the budget, so frequent rounds would pause the sampling.
        sampler._MAX_CREDIT_SECONDS = sampler._MAX_TOTAL_DEBT_SECONDS = 60
        super().run()
