"""Why a pod is not running, in Kubernetes' own words. No I/O."""

from collections.abc import Mapping, Sequence
from typing import Any

from prefect_hetero.clusters.adaptive.scaler import Trouble

Raw = Mapping[str, Any]

_HOPELESS = ("InvalidImageName", "ErrImageNeverPull", "CrashLoopBackOff")
_ORDINARY = ("ContainerCreating", "PodInitializing")
_MOST_CHARACTERS = 600


def explain_pod(pod: Raw, events: Sequence[Raw]) -> Trouble | None:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    phase = status.get("phase", "Pending")
    for condition in status.get("conditions") or ():
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return Trouble(f"The pod {name} is {phase}: {_reason(condition)}")
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    for container in containers:
        waiting = container.get("state", {}).get("waiting")
        if waiting and waiting.get("reason") not in _ORDINARY:
            text = f"The pod {name} is {phase}: {_reason(waiting)}"
            if last := container.get("lastState", {}).get("terminated"):
                text += f" It last ended with code {last.get('exitCode')}: {_reason(last)}"
            return Trouble(text, fatal=waiting.get("reason") in _HOPELESS)
    warnings = [event for event in events if event.get("type") == "Warning"]
    # A pod that has a node by now has outgrown its scheduling failures.
    warnings = [event for event in warnings if event.get("reason") != "FailedScheduling"]
    if phase == "Pending" and warnings:
        last = max(warnings, key=lambda event: event.get("lastTimestamp") or "")
        return Trouble(f"The pod {name} is Pending: {_reason(last)}")
    if phase != "Running":
        return Trouble(f"The pod {name} is {phase}: {_reason(status) or 'it is starting.'}")
    return None


def explain_deployment(deployment: Raw) -> Trouble | None:
    """A quota, a policy or a missing service account can keep a pod from being made at all."""
    for condition in deployment.get("status", {}).get("conditions") or ():
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            return Trouble(f"{deployment['metadata']['name']} has no pod: {_reason(condition)}")
    return None


def _reason(state: Raw) -> str:
    message = " ".join(str(state.get("message") or "").split())[-_MOST_CHARACTERS:]
    text = ": ".join(filter(None, [state.get("reason"), message]))
    return text and f"{text.rstrip('.')}."
