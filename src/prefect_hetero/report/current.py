"""The report of the run that is under way."""

from prefect.context import FlowRunContext

from prefect_hetero.errors import HeteroError
from prefect_hetero.placement.scheduler import Coordinator
from prefect_hetero.placement.scope import Scope
from prefect_hetero.report.placement import PlacementReport, build_report


def placement_report() -> PlacementReport:
    """Inside a flow, return where its tasks and their Dask work have run so far."""
    return build_report(*flow_scope("placement_report").ask(Coordinator.history))


def flow_scope(what: str) -> Scope:
    """Return the current flow's own view of its cluster."""
    flow = FlowRunContext.get()
    connection = getattr(flow and flow.task_runner, "_connection", None)
    if connection is None:
        raise HeteroError(f"{what} must be called inside a flow that has a HeteroTaskRunner.")
    scope: Scope = connection().scope
    return scope
