"""Cost estimates, each in bytes that could be copied in the same time.

They only select where work runs: on the event loop, on a thread or in a child process.
"""

import math
from collections.abc import Mapping

import numpy as np

from normserve.engine.plan import Plan
from normserve.engine.samples.context import ContextPass
from normserve.engine.staged import StagedPass
from normserve.normalizer import Normalizer

# The cost of planning, running and sampling one member of a multi, or of planning one recipe step.
MEMBER_COST = 2**17
_NAME_COST, _PARAMETER_COST, _STAGED_VALUE_COST = 1000, 16, 128
_STAGED = (StagedPass, ContextPass)


def estimate_planning_cost(setting: object) -> int:
    """Estimate the cost of planning `setting`, a normalizer or one of its spec values."""
    if isinstance(setting, Normalizer):
        group_cost = setting.group_count * math.prod(setting.feature_shape) * _PARAMETER_COST
        return group_cost + estimate_planning_cost(setting.get_brief_settings())
    if isinstance(setting, Mapping):
        return MEMBER_COST + sum(map(estimate_planning_cost, setting.values()))
    if isinstance(setting, list | tuple):
        has_steps = setting and isinstance(setting[0], Mapping | Normalizer)
        return sum(map(estimate_planning_cost, setting)) if has_steps else len(setting) * _NAME_COST
    return setting.size * _PARAMETER_COST if isinstance(setting, np.ndarray) else 0


def estimate_execution_cost(plan: Plan, value_count: int) -> int:
    """Estimate the cost of running `plan` on `value_count` values, excluding writing the result."""
    is_slow = type(plan.executor) in _STAGED or plan.unseen_count is not None
    return value_count * _STAGED_VALUE_COST if is_slow else 0


def estimate_matching_cost(normalizer: Normalizer, member: str | None) -> int:
    """Estimate the cost of matching the fitted columns of `member` in records or in a table."""
    members = normalizer.get_members(None)
    selected_member = members.get(member) or next(iter(members.values()), normalizer)
    return len(selected_member.columns or ()) * _NAME_COST
