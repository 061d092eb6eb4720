"""The grammar of `cluster up` and `worker`."""

import argparse


def add_up(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-v", "--verbose", action="store_true", help="show all logs and tracebacks")
    add("--port", type=_port, default=8786, help="the scheduler's; 0 for any (default: 8786)")
    add("--scheduler-file", metavar="FILE", help="write the address there, once the cluster is up")
    add("--no-workers", action="store_true", help="run only the scheduler here")
    add(
        "--idle-timeout",
        type=_whole,
        metavar="SECONDS",
        help="stop when no flow has been connected for so long (default: never)",
    )
    add("--status-port", type=_port, metavar="PORT", help="answer health checks there, over HTTP")
    _shared(parser, "127.0.0.1")


def add_worker(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "address",
        nargs="?",
        metavar="ADDRESS",
        help="the scheduler's, or the name of a hetero-existing-cluster Block",
    )
    add("--scheduler-file", metavar="FILE", help="read the address there; the file may appear late")
    add("--name", help="what the workers' names begin with (default: from the host's name)")
    add(
        "--wait",
        dest="wait_seconds",
        type=_whole,
        metavar="SECONDS",
        help="how long to wait for the scheduler (default: the Block's wait_seconds, or 60)",
    )
    _shared(parser, "the one that leads to the scheduler")


def _shared(parser: argparse.ArgumentParser, host: str) -> None:
    add = parser.add_argument_group("workers").add_argument
    add("--block", metavar="BLOCK", help="type-slug/name of a hetero-local-cluster Block")
    add("--settings", default="{}", metavar="JSON", help="fields of that Block, which win over it")
    add("--cpu-workers", type=_whole, metavar="N", help="default: as many as fill the cores")
    add("--gpu-workers", type=_whole, metavar="N", help="default: one for each GPU")

    network = parser.add_argument_group("network")
    place = network.add_mutually_exclusive_group().add_argument
    place("--host", help=f"the address to listen on (default: {host})")
    place("--interface", help="or that of this network interface, such as eth0")
    add = network.add_argument
    add("--tls-ca-file", metavar="FILE", help="the cluster's certificate authority")
    add("--tls-cert-file", metavar="FILE", help="this machine's certificate")
    add("--tls-key-file", metavar="FILE", help="its key, unless the certificate's file holds it")
    add(
        "--insecure",
        action="store_true",
        help="listen beyond loopback without TLS, so that anybody there can run code",
    )


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"needs a whole number, not {text!r}")
    return int(text)


def _port(text: str) -> int:
    if _whole(text) > 65535:
        raise argparse.ArgumentTypeError(f"needs a port up to 65535, not {text}")
    return int(text)
