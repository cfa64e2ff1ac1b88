"""Rules for random numbers."""

from ..editor import RANDOM_OPS
from .rule import Rule, Site


def _draws(site: Site) -> bool:
    """Whether it draws random numbers. A Dropout does so only in training mode."""
    if site.node.op_type != "Dropout":
        return True
    return site.has(2) and ((is_training := site.array(2)) is None or bool(is_training))


RULES = (Rule("random", " ".join(sorted(RANDOM_OPS)), "QNN draws the same numbers at every run", _draws),)
