"""Credential Blocks, as the options of the file systems that they open."""

import hashlib
import json
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefect_hetero.errors import HeteroError

_assumed: dict[str, tuple[float, dict[str, str]]] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Credentials:
    """What a Block says, as plain values: a worker needs neither the Block nor its package.

    Attributes:
        role: The arguments of AWS's AssumeRole, if the keys only serve to take on a role.
    """

    kind: str
    options: dict[str, Any] = field(repr=False)
    role: dict[str, Any] | None = field(default=None, repr=False)


def credentials_of(storage: Any) -> Credentials:
    """Return the credentials of a Block, or of the Block saved under a "type-slug/name"."""
    block = _load(storage) if isinstance(storage, str) else _undumped(storage)
    # By name, as neither prefect-aws nor prefect-gcp need be installed.
    for cls in type(block).__mro__:
        if convert := _CONVERTERS.get(cls.__name__):
            return convert(block)
    raise HeteroError(
        f"`storage` must be a Block of type {', '.join(_CONVERTERS)}, or the name of a saved one, "
        f"but is a {type(block).__name__}. Plain options go in `storage_options`."
    )


def _undumped(storage: Any) -> Any:
    """A flow parameter with no type gets a Block from `run_deployment` as a dict."""
    from prefect_hetero._compat.dumped_blocks import as_block, reason_of

    try:
        return as_block(storage)
    except ValueError as error:
        raise HeteroError(f"`storage` cannot be used. {reason_of(error)}") from None


def _load(name: str) -> Any:
    from prefect.blocks.core import Block

    import prefect_hetero.storage.hdfs  # noqa: F401  (registers the Block's type)

    if name.count("/") != 1:
        raise HeteroError(
            "`storage` must name a Block by its type and name, such as 'hetero-hdfs/lake'. "
            "`prefect block ls` lists them."
        )
    try:
        return Block.load(name, _sync=True)  # type: ignore[call-arg]
    except KeyError:
        raise HeteroError(
            f"The Block {name!r} is of a type that is not installed here. "
            "Install its package, such as prefect-aws or prefect-gcp."
        ) from None
    except ValueError as error:
        raise HeteroError(
            f"The Block {name!r} cannot be loaded: {error} `prefect block ls` lists the saved ones."
        ) from None


def _hdfs(block: Any) -> Credentials:
    return Credentials("hdfs", block._options())


def _aws(block: Any) -> Credentials:
    options = _s3_options(
        block,
        key=block.aws_access_key_id,
        secret=block.aws_secret_access_key and block.aws_secret_access_key.get_secret_value(),
        token=block.aws_session_token,
        profile=block.profile_name,
    )
    if not getattr(block, "assume_role_arn", None):
        return Credentials("s3", options)
    role = {"RoleArn": block.assume_role_arn, "RoleSessionName": "prefect-hetero"}
    return Credentials("s3", options, role | block.assume_role_kwargs.get_params_override())


def _minio(block: Any) -> Credentials:
    secret = block.minio_root_password.get_secret_value()
    return Credentials("s3", _s3_options(block, key=block.minio_root_user, secret=secret))


def _s3_options(block: Any, **keys: str | None) -> dict[str, Any]:
    given = block.aws_client_parameters
    verify = given.verify_cert_path or given.verify
    client = {
        "region_name": block.region_name,
        "api_version": given.api_version,
        "verify": verify if verify is None or isinstance(verify, bool) else str(verify),
    }
    return _present(
        **keys,
        endpoint_url=given.endpoint_url,
        use_ssl=given.use_ssl,
        client_kwargs=_present(**client),
        config_kwargs=given.config,
    )


def _gcp(block: Any) -> Credentials:
    token: Any = "google_default"
    if block.service_account_info:
        token = block.service_account_info.get_secret_value()
    elif block.service_account_file:
        # Read where the Block was checked: gcsfs would take a missing file's path for a token.
        token = json.loads(Path(block.service_account_file).read_text())
    return Credentials("gcs", _present(token=token, project=block.project))


_CONVERTERS = {
    "HDFS": _hdfs,
    "AwsCredentials": _aws,
    "MinIOCredentials": _minio,
    "GcpCredentials": _gcp,
}


def _present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def assume_role(options: dict[str, Any], role: dict[str, Any]) -> dict[str, Any]:
    """Return s3fs options with the role's keys, which are replaced well before they expire."""
    from botocore.session import Session

    identity = hashlib.sha256(repr((options, role)).encode()).hexdigest()
    with _lock:
        renew_at, keys = _assumed.get(identity, (0.0, {}))
        if (now := time.time()) >= renew_at:
            sts = Session(profile=options.get("profile")).create_client(
                "sts",
                aws_access_key_id=options.get("key"),
                aws_secret_access_key=options.get("secret"),
                aws_session_token=options.get("token"),
                region_name=options["client_kwargs"].get("region_name"),
            )
            got = sts.assume_role(**role)["Credentials"]
            keys = {
                "key": got["AccessKeyId"],
                "secret": got["SecretAccessKey"],
                "token": got["SessionToken"],
            }
            _assumed[identity] = ((now + got["Expiration"].timestamp()) / 2, keys)
    return {name: value for name, value in options.items() if name != "profile"} | keys
