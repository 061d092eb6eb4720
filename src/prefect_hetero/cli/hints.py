"""Names the flags that stand for the Python arguments in an error."""

import re

_FLAGS = {
    r"\bheader=\d": "--header-after N",
    r"\bheader=[TF]|`header`": "--header or --no-header",
} | {
    rf"`{argument}`|\b{argument}=": flag
    for argument, flag in {
        "alias": "--alias",
        "catalog": "--catalog",
        "decimal": "--decimal",
        "dtypes": "--dtype COL=TYPE",
        "encoding": "--encoding",
        "escapechar": "--escapechar",
        "exclude": "--exclude",
        "format": "--format",
        "group": "--group",
        "missing": "--missing",
        "model_name": "--model-name",
        "na_values": "--na-value",
        "names": "--name",
        "node_local": "--node-local",
        "output": "--output",
        "overwrite": "--overwrite",
        "positive": "--positive",
        "quoting": "--quoting or --no-quoting",
        "sep": "--sep",
        "skip_footer": "--skip-footer",
        "space": "--space",
        "study": "--study",
        "study_name": "--study-name",
        "thousands": "--thousands",
        "timeout_seconds": "--timeout",
        "tracking": "--tracking",
        "valid": "--valid",
        "version": "--version",
        "workers_per_trial": "--workers-per-trial",
    }.items()
}


def flag_hint(message: str) -> str:
    """Give the flags for the Python arguments that an error's remedy names.

    >>> flag_hint("Pass skip_footer=1, or `decimal`.")
    ' On the command line: --decimal, --skip-footer.'
    """
    flags = [flag for mention, flag in _FLAGS.items() if re.search(mention, message)]
    return f" On the command line: {', '.join(flags)}." if flags else ""
