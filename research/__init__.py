"""What is studied: policies, routers, the scheduler core, workloads and metrics.

These names are the public API.
"""

from research.checking import check_policy
from research.cluster.router import Destination, Router
from research.costs import Costs, Shape
from research.errors import HeadwayError, InputError, PolicyError
from research.policy import Policy
from research.views import Progress, Replica, Request
from research.workloads.job import Tier

__version__ = "0.2.0"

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
