"""Lists a worker's plugins without sending it a function.

`doctor` must work where prefect-hetero is missing or Python differs, so it sends an expression.
Outside a task, an expression can find its worker only through the private `Worker._instances`.
"""

from distributed import Client

_EXPRESSION = "[name for w in __import__('distributed').Worker._instances for name in w.plugins]"


def worker_plugin_names(client: Client) -> dict[str, list[str]]:
    """Return the names of the plugins in each worker's process, by the worker's address."""
    names: dict[str, list[str]] = client.run(eval, _EXPRESSION, {})
    return names
