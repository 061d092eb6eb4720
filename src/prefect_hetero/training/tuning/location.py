"""Where a study is kept: a database or a folder. Its URL may hold a password. Needs no Optuna."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

import fsspec
from prefect.blocks.core import Block
from prefect.blocks.system import Secret
from pydantic import SecretStr

from prefect_hetero.errors import HeteroError
from prefect_hetero.models.files import Folder
from prefect_hetero.storage.failures import on_this_worker
from prefect_hetero.utils.urls import KINDS, WEB, is_local, protocol_of

DEFAULT_NAME = "tune_xgboost"

_EXAMPLES = "a folder, or a database URL such as postgresql://user:password@host/optuna"
_SQLITE = re.compile(r"(sqlite[\w+]*:///)(?!:memory:|file:)([^?]+)(.*)", re.DOTALL)
_LIKE_A_URL = re.compile(r"\s*[\w+]{2,}:/|[^/]*:.*@|.*://", re.DOTALL)


@dataclass(frozen=True)
class Database:
    """A study in a database that SQLAlchemy opens. `file` is SQLite's."""

    url: str = field(repr=False)
    name: str
    file: str = ""

    def __str__(self) -> str:
        """Show only the host and the database, as a password may hold any character."""
        protocol, _, rest = self.url.partition("://")
        if self.file:
            return f"{self.name!r} in {self.file}{on_this_worker()}"
        # With an `@` after a `?`, either of them may be part of a password.
        place = "" if "@" in rest.partition("?")[2] else rest.rpartition("@")[2].partition("?")[0]
        is_plain = re.fullmatch(r"([\w.-]+|\[[\w:]+\])?(:\d+)?(/[\w./-]*)?", place)
        return f"{self.name!r} in {protocol}://{place if place and is_plain else '***'}"

    def scrub(self, text: str) -> str:
        """Mask a driver's message. It quotes parts of a password that it has split wrongly."""
        rest = self.url.partition("://")[2]
        login, query = rest.rpartition("@")[0] or rest.partition("/")[0], rest.partition("?")[2]
        secrets = [login.partition(":")[2], *re.findall(r"=([^&]*)", query)]
        secrets += [unquote(each) for each in secrets]
        parts = {part for each in secrets for part in (each, *re.split(r"[@:/?&=;\s]", each))}
        for part in sorted(filter(None, parts), key=len, reverse=True):
            text = re.sub(rf"(?<![^\W_]){re.escape(part)}(?![^\W_])", "***", text)
        return text


@dataclass(frozen=True)
class StudyFolder:
    """A study in a folder of its own, on any store."""

    folder: Folder
    name: str

    def __str__(self) -> str:
        return f"in {self.folder}{on_this_worker() if is_local(self.folder.url) else ''}"

    def scrub(self, text: str) -> str:
        return text.replace(self.folder.url, str(self.folder))


Location = Database | StudyFolder


def locate(
    study: object, name: str | None, storage: Block | str | None, flow_folder: str
) -> Location | None:
    """Read the arguments `study`, `study_name` and `storage`. No error quotes the first."""
    if study is None:
        for argument, given in (("study_name", name), ("storage", storage)):
            if given is not None:
                raise HeteroError(f"`{argument}` needs `study`, which is {_EXAMPLES}.")
        return None
    if name is not None and not (isinstance(name, str) and name.strip(". ")):
        raise HeteroError(f"`study_name` must be a name, such as 'fares', not {name!r}.")
    url = _revealed(study)
    protocol = protocol_of(url)
    if protocol in WEB or (_LIKE_A_URL.match(url) and not url.lower().startswith(f"{protocol}:")):
        raise HeteroError(f"`study` must be {_EXAMPLES}, but is a URL of another form.")
    if is_local(url) or protocol in KINDS or protocol in fsspec.available_protocols():
        if "://" not in url:
            url = _absolute(url, flow_folder)
        folder = Folder(url, storage)
        return StudyFolder(folder.child(quote(name, safe="")) if name else folder, DEFAULT_NAME)
    if storage is not None:
        raise HeteroError("`storage` is for a `study` in a folder. A database's URL has its login.")
    if found := _SQLITE.fullmatch(url):
        file = _absolute(found[2], flow_folder)
        return Database(found[1] + file + found[3], name or DEFAULT_NAME, file)
    if protocol.startswith("sqlite"):
        raise HeteroError("A `study` in SQLite must name a file, as in sqlite:///studies.db.")
    # Many services give out `postgres://`, which SQLAlchemy does not take.
    return Database(re.sub(r"^postgres(?=[:+])", "postgresql", url), name or DEFAULT_NAME)


def _revealed(study: object) -> str:
    if isinstance(study, Secret):
        study = study.get()
    if isinstance(study, SecretStr):
        study = study.get_secret_value()
    if not isinstance(study, str | os.PathLike):
        raise HeteroError(
            f"`study` must be {_EXAMPLES}, as text or in a Secret Block, but is a "
            f"{type(study).__name__}."
        )
    if not (text := str(os.fspath(study)).strip()):
        raise HeteroError(f"`study` is empty. Leave it out, or give {_EXAMPLES}.")
    return text


def _absolute(path: str, flow_folder: str) -> str:
    path = os.path.expanduser(path)
    if not (os.path.isabs(path) or os.path.isdir(flow_folder)):
        raise HeteroError(
            f"`study` is relative to the flow's folder, {flow_folder}, which does not exist"
            f"{on_this_worker()}, so a later run would not find the study. Give a folder that all "
            "CPU workers share, one on HDFS or S3, or a database's URL."
        )
    return os.path.join(flow_folder, path)
