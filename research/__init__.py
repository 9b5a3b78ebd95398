"""What is studied: policies, the scheduler core, workloads and metrics. These names are the public API."""

from research.checking import check_policy
from research.costs import Costs, Shape
from research.errors import HeadwayError, InputError, PolicyError
from research.job import Tier
from research.policy import Policy
from research.views import Progress, Replica, Request

__all__ = [
    "Costs",
    "HeadwayError",
    "InputError",
    "Policy",
    "PolicyError",
    "Progress",
    "Replica",
    "Request",
    "Shape",
    "Tier",
    "check_policy",
]
