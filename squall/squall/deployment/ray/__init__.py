"""The launcher for `--on ray`. Ray is optional, so modules that import it are loaded only after `connect_ray`."""

from squall.deployment.launcher import Launcher, build_wait_arguments
from squall.planning.plan import Plan


def create_ray_launcher(plan: Plan) -> Launcher:
    """Return the launcher. The actors are scheduled here, so that a scheduling failure leaves no run directory."""
    from squall.deployment.ray.connection import connect_ray

    wait_arguments = build_wait_arguments(plan)
    connect_ray()
    from squall.deployment.ray.launcher import RayLauncher

    return RayLauncher(plan, wait_arguments).launch
