"""What is studied: policies, routers, the scheduler core, workloads and metrics. These names are the public API."""

from research.checking import check_policy
from research.costs import Costs, Shape
from research.errors import HeadwayError, InputError, PolicyError
from research.job import Tier
from research.policy import Policy
from research.router import Destination, Router
from research.views import Progress, Replica, Request

__all__ = [
    "Costs",
    "Destination",
    "HeadwayError",
    "InputError",
    "Policy",
    "PolicyError",
    "Progress",
    "Replica",
    "Request",
    "Router",
    "Shape",
    "Tier",
    "check_policy",
]
