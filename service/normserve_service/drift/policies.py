"""Validates the feature names and indices in a drift policy."""

from dataclasses import replace

from normserve.drift.baseline import Baseline, build_baselines
from normserve.drift.policy import Policy
from normserve.errors import InvalidInput
from normserve.normalizer import Normalizer
from normserve.refs import Ref
from normserve.utils.messages import format_values
from normserve_service.runtime.processes import ProcessPool
from normserve_service.serving.registry import Registry


async def check_ignored_features(
    name: str, policy: Policy, registry: Registry, processes: ProcessPool
) -> None:
    """Raise `InvalidInput` if `policy` ignores a feature of no latest or aliased version."""
    latest, aliases = await registry.read(
        lambda store: (store.resolve_ref(Ref(name)), store.get_aliases(name))
    )
    # The latest version is checked last, so that the error lists its features.
    for version in [*set(aliases.values()) - {latest}, latest] if policy.ignore else ():
        normalizer = (await registry.resolve(Ref(name, version))).normalizer
        policy = await processes.run(_filter_unknown_entries, normalizer, policy, version == latest)


def _filter_unknown_entries(normalizer: Normalizer, policy: Policy, is_last: bool) -> Policy:
    member_baselines = build_baselines(normalizer)
    unknown = policy.find_unknown_entries(member_baselines)
    if unknown and is_last:
        raise build_unknown_features_error("ignore", unknown, member_baselines)
    return replace(policy, ignore=tuple(unknown))


def build_unknown_features_error(
    option: str, unknown: list[str | int], member_baselines: dict[str, Baseline]
) -> InvalidInput:
    """Return the error for the `unknown` entries of `option`, which match no feature."""
    names = [name for baseline in member_baselines.values() for name in baseline.columns or ()]
    feature_count = max(
        (baseline.feature_count for baseline in member_baselines.values()), default=0
    )
    hint = (
        f"The features have the indexes 0 to {feature_count - 1}"
        if feature_count
        else "There are none"
    )
    if names:
        hint += f", and the names {format_values(names)}"
    if any(member_baselines):
        hint += ", alone or as in member/name"
    return InvalidInput(
        f"{option} has {format_values(unknown)}, which matches no watched feature. {hint}."
    )
