"""A real Jupyter kernel, driven as a notebook's front end drives it."""

import json
import re
import sys
from dataclasses import dataclass, field
from textwrap import dedent

import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

_SECONDS = 150


@dataclass
class Cell:
    """What a cell showed: its text, the forms of its value, and the error that ended it."""

    text: str = ""
    value: dict = field(default_factory=dict)
    error: str = ""


class Kernel:
    def __init__(self, folder, environment):
        (spec := folder / "kernels" / "test").mkdir(parents=True)
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        (spec / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "test"}))
        self.manager = KernelManager(
            kernel_name="test",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(spec.parent)]),
            connection_file=str(folder / "kernel.json"),
        )
        # Under pytest, a kernel would not show what its child processes write.
        environment = {k: v for k, v in environment.items() if k != "PYTEST_CURRENT_TEST"}
        self.manager.start_kernel(cwd=folder, env=environment | {"IPYTHONDIR": str(folder / "ip")})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(_SECONDS)

    def start(self, code):
        return self.client.execute(dedent(code), stop_on_error=False)

    def finish(self, request, interrupt_at=None):
        """Collect a cell's output. With `interrupt_at`, interrupt it once it has shown that."""
        cell = Cell()
        while True:
            message = self.client.get_iopub_msg(timeout=_SECONDS)
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != request:
                continue
            if kind == "stream":
                cell.text += content["text"]
            elif kind == "display_data":
                cell.text += re.sub(r"\x1b\[[\d;]*m", "", content["data"]["text/plain"])
            elif kind == "execute_result":
                cell.value = content["data"]
            elif kind == "error":
                cell.error = f"{content['ename']}: {content['evalue']}"
            elif kind == "status" and content["execution_state"] == "idle":
                return cell
            if interrupt_at and interrupt_at in cell.text:
                self.manager.interrupt_kernel()
                interrupt_at = None

    def run(self, code):
        cell = self.finish(self.start(code))
        assert not cell.error, f"{cell.error}\n{cell.text}"
        return cell

    def value(self, code):
        return self.run(code).value["text/plain"]

    def descendants(self):
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)

    def close(self):
        self.client.stop_channels()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel()
