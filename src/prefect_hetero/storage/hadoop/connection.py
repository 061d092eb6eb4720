"""Calls to HDFS that end in a result or a clear error, within a time limit."""

import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import TypeVar

from hdfs_native import Client

from prefect_hetero.errors import HeteroError
from prefect_hetero.storage.failures import cannot_use
from prefect_hetero.storage.hadoop import diagnosis
from prefect_hetero.storage.hadoop.clients import (
    Recipe,
    drop_client,
    new_client,
    outlast_inherited_sockets,
    shared_client,
)
from prefect_hetero.storage.hadoop.deadline import Stalled, collect, within
from prefect_hetero.storage.hadoop.diagnosis import PASSING, Kind
from prefect_hetero.storage.hadoop.gssapi import KerberosError, try_keytab
from prefect_hetero.storage.hadoop.logins import Login, kerberos_login, turns
from prefect_hetero.storage.hadoop.probe import Found, probe
from prefect_hetero.storage.hadoop.routes import Route, find_route
from prefect_hetero.storage.hadoop.settings import Settings

T = TypeVar("T")

_PROBE_SECONDS = 2.0

# What earlier calls found out: which NameNode to try first, and which HDFS asked for Kerberos.
_first: dict[Route, int] = {}
_kerberized: set[Route] = set()


@dataclass(frozen=True)
class Connection:
    """The way to one HDFS as one user. It holds no socket: clients belong to the process."""

    settings: Settings
    protocol: str

    def route(self, path: str) -> Route:
        try:
            return find_route(self.settings, self.protocol)
        except HeteroError as error:
            raise cannot_use(f"{self.protocol}://{path}", str(error)) from None

    def ask(self, path: str, question: Callable[[Client], T]) -> T:
        """Make a call that changes nothing, as often as it takes."""
        return self.gather(path, lambda client: [question(client)])[0]

    def gather(self, path: str, produce: Callable[[Client], Iterable[T]]) -> list[T]:
        """Like `ask`, for a call whose answer comes in pieces."""
        outlast_inherited_sockets()
        limit = self.settings.timeout_seconds
        deadline = None
        pause = 0.05
        while True:
            started = time.monotonic()
            recipe = self._recipe(path, patient=False)
            # A frozen NameNode must leave time to try the others.
            patience = limit / max(len(recipe.route.namenodes), 1)
            if deadline:
                patience = min(patience, max(deadline - started, 1))
            try:
                return self._attempt(recipe, shared_client, produce, patience)
            except Exception as error:
                now = time.monotonic()
                stalled = isinstance(error, Stalled)
                # A long read that was making progress still gets time to try again.
                spent = patience if stalled else min(now - started, limit / 2)
                deadline = deadline or now + limit - spent
                kind = diagnosis.classify(error)
                if stalled:
                    drop_client(recipe)
                    _first[recipe.route] = (recipe.first + 1) % max(len(recipe.route.namenodes), 1)
                if kind not in PASSING or now + pause >= deadline:
                    raise self._explain(recipe, path, error) from None
                if kind is Kind.CONNECTION and not stalled:
                    self._check_address(recipe, path)
            time.sleep(pause)
            pause = min(pause * 2, 1)

    def change(self, path: str, action: Callable[[Client], T], *, writing: bool = False) -> T:
        """Make a call that must not be made twice. `writing` says that it opens a file."""
        # An outage is sat out first, so that a call we gave up on is not left to take effect.
        self.ask(path, _ping)
        recipe = self._recipe(path, patient=True)
        # An open file renews its lease out of turn, and so could connect as the wrong user.
        source = new_client if writing and not recipe.login else shared_client
        try:
            return _once_ready(
                lambda: self._attempt(recipe, source, lambda c: [action(c)], recipe.timeout)[0],
                recipe.timeout,
            )
        except Exception as error:
            if isinstance(error, Stalled):
                drop_client(recipe)
            raise self._explain(recipe, path, error) from None

    def carry_on(self, path: str, step: Callable[[], object]) -> None:
        """Make a call on a file that is open for writing."""
        try:
            within(self.settings.timeout_seconds, step)
        except Exception as error:
            raise self._explain(self._recipe(path, patient=True), path, error) from None

    def _recipe(self, path: str, patient: bool) -> Recipe:
        settings, route = self.settings, self.route(path)
        login = None
        if settings.names_a_login or route.authentication == "kerberos" or route in _kerberized:
            try:
                login = kerberos_login(settings)
            except HeteroError as error:
                raise cannot_use(route.url + path, str(error)) from None
        first = _first.get(route, 0)
        return Recipe(route, login, settings.user, settings.timeout_seconds, first, patient)

    @staticmethod
    def _attempt(
        recipe: Recipe,
        source: Callable[[Recipe], Client],
        produce: Callable[[Client], Iterable[T]],
        seconds: float,
    ) -> list[T]:
        with nullcontext() if recipe.login else turns.taken_by(recipe.user):
            return collect(lambda: produce(source(recipe)), seconds)

    def _check_address(self, recipe: Recipe, path: str) -> None:
        """Raise if waiting cannot help. Take note if the NameNode asks for Kerberos."""
        route = recipe.route
        found = _survey(route)
        if Found.KERBEROS in found.values() and not recipe.login:
            if route.authentication:
                raise cannot_use(
                    route.url + path,
                    "The NameNode asks for Kerberos, but the Hadoop settings say "
                    f"{route.authentication}. Give the HDFS Block a keytab or a ticket cache.",
                )
            _kerberized.add(route)
        if found and set(found.values()) == {Found.STRANGER}:
            raise cannot_use(route.url + path, diagnosis.advice_on_namenodes(found, 0))

    def _explain(self, recipe: Recipe, path: str, error: Exception) -> Exception:
        if isinstance(error, HeteroError):
            return error
        kind = diagnosis.classify(error)
        if kind is Kind.PATH:
            return diagnosis.path_error(error, path)
        reason = None
        if kind is Kind.LOGIN and recipe.login:
            reason = _why_keytab_fails(recipe.login)
        elif kind is Kind.CONNECTION:
            found = _survey(recipe.route)
            if found and not {Found.KERBEROS, Found.OPEN} & set(found.values()):
                reason = diagnosis.advice_on_namenodes(found, recipe.timeout)
        reason = reason or diagnosis.advice(kind, error, recipe.timeout)
        return cannot_use(recipe.route.url + path, reason)


def _once_ready(call: Callable[[], T], seconds: float) -> T:
    """Repeat a call while the NameNode says that it is not ready, and so has done nothing."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            return call()
        except Exception as error:
            if diagnosis.classify(error) is not Kind.NOT_READY or time.monotonic() >= deadline:
                raise
        time.sleep(0.25)


def _ping(client: Client) -> None:
    # The root of a viewfs need not be mounted.
    with suppress(FileNotFoundError):
        client.get_file_info("/")


def _survey(route: Route) -> dict[str, Found]:
    found = {}
    seconds = _PROBE_SECONDS / max(len(route.namenodes), 1)
    for address in route.namenodes:
        try:
            # Looking up a host name has no time limit of its own.
            found[address] = within(1.5 * seconds, probe, address, seconds)
        except Stalled:
            found[address] = Found.UNREACHABLE
    return found


def _why_keytab_fails(login: Login) -> str | None:
    # hdfs-native says "No credentials cache found", whatever is wrong with a keytab.
    keytab, principal = login.keytab, login.principal
    if not keytab or not principal:
        return None
    try:
        within(_PROBE_SECONDS, try_keytab, keytab, principal)
    except (KerberosError, Stalled) as error:
        return (
            f"The keytab could not log in as {principal} ({str(error) or 'the KDC is silent'}). "
            "Check that its keys are current, and that krb5.conf names a KDC that is up."
        )
    return None
