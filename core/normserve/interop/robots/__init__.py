"""The statistics of robot policies, with one module per project that writes them."""

from normserve.interop.robots.gr00t import GR00T
from normserve.interop.robots.lerobot import LEROBOT, LEROBOT_EPISODES
from normserve.interop.robots.lerobot_processors import LEROBOT_PROCESSOR
from normserve.interop.robots.openpi import OPENPI
from normserve.interop.robots.openvla import OCTO, OPENVLA

__all__ = [
    "GR00T",
    "LEROBOT",
    "LEROBOT_EPISODES",
    "LEROBOT_PROCESSOR",
    "OCTO",
    "OPENPI",
    "OPENVLA",
]
