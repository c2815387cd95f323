"""A real Jupyter kernel, driven as a front end would drive it."""

import contextlib
import json
import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import nbformat
import psutil
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

ROOT = Path(__file__).parents[2]
NOTEBOOK = ROOT / "notebooks" / "colab_llm.ipynb"


def code_cells(path=NOTEBOOK, **form):
    """The code of each cell by its id, with `form` filled in as Colab would."""
    cells = {c.id: c.source for c in nbformat.read(path, 4).cells if c.cell_type == "code"}
    for name, value in form.items():
        slot = re.compile(rf"^{name} = .*?(?=  # @param)", re.MULTILINE)
        [(cell, found)] = [(c, found) for c in cells if (found := slot.search(cells[c]))]
        value = value if isinstance(value, bool) else str(value)
        cells[cell] = cells[cell].replace(found[0], f"{name} = {value!r}")
    return cells


@dataclass
class Run:
    """What the kernel has sent since a cell began."""

    id: str
    done: bool = False
    text: str = ""
    error: str | None = None  # the traceback as it is shown
    widget_values: list = field(default_factory=list)
    widgets: dict = field(default_factory=dict)  # by id, each one's state as it would be saved
    outputs: str = ""  # what is always saved
    everything: str = ""

    def printed(self, label):
        return re.findall(rf"^{label}: +(.*)$", self.text, re.MULTILINE)

    @property
    def panel(self):
        return "".join(str(state.get("value")) for state in self.widgets.values())

    @property
    def keys(self):
        """Those in the links that the panel shows."""
        return set(re.findall(r"#key=([\w-]+)", self.panel))

    def widget(self, label):
        """The id of the latest widget with this description or placeholder."""
        return [
            name
            for name, state in self.widgets.items()
            if label in (state.get("description"), state.get("placeholder"))
        ][-1]


class Kernel:
    def __init__(self, manager, client):
        self._manager, self._client = manager, client

    @property
    def children(self):
        return psutil.Process(self._manager.provisioner.pid).children(recursive=True)

    def run(self, code, until=lambda run: False):
        """Returns when the cell ends, or as soon as `until(run)` holds."""
        return self.follow(self.queue(code), until)

    def run_all(self, cells, until=lambda run: False):
        """Returns the Serve cell's run."""
        for name in list(cells)[: list(cells).index("serve")]:
            assert self.run(cells[name]).error is None
        return self.run(cells["serve"], until)

    def queue(self, code):
        return Run(self._client.execute(code, stop_on_error=False))

    def click(self, run, label, event="click"):
        self._tell(run.widget(label), {"method": "custom", "content": {"event": event}})

    def fill(self, run, label, value):
        self._tell(run.widget(label), {"method": "update", "state": {"value": value}})

    def _tell(self, widget, data):
        message = self._client.session.msg("comm_msg", {"comm_id": widget, "data": data})
        self._client.shell_channel.send(message)

    def evaluate(self, expression):
        run = self.run(f"print(__import__('json').dumps({expression}))")
        assert run.error is None
        return json.loads(run.text)

    def interrupt(self, run):
        self._manager.interrupt_kernel()
        return self.follow(run)

    def follow(self, run, until=lambda run: False):
        return self.watch(run, lambda run: run.done or until(run))

    def watch(self, run, until):
        """Also after the cell has ended."""
        while not until(run):
            message = self._client.get_iopub_msg(timeout=240)
            content, own = message["content"], message["parent_header"].get("msg_id") == run.id
            match message["msg_type"]:
                case "status" if own:
                    run.done = content["execution_state"] == "idle"
                case "stream" if own:
                    run.text += content["text"]
                case "error":
                    run.error = "\n".join(content["traceback"])
                case "comm_open" | "comm_msg" if state := content["data"].get("state"):
                    run.widgets.setdefault(content["comm_id"], {}).update(state)
                    run.widget_values.append(state.get("value"))
            if message["msg_type"] in ("stream", "display_data", "execute_result", "error"):
                run.outputs += str(content)
            if message["msg_type"] != "execute_input":
                run.everything += str(content)
        return run


@contextlib.contextmanager
def started(python, cwd, environment):
    # Sockets in a folder of its own cannot collide with another worker's, as TCP ports can.
    with tempfile.TemporaryDirectory() as folder:
        argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        Path(folder, "own").mkdir()
        Path(folder, "own", "kernel.json").write_text(json.dumps({"argv": argv}))
        manager = KernelManager(
            kernel_name="own",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[folder]),
            transport="ipc",
            ip=f"{folder}/socket",
        )
        manager.start_kernel(cwd=str(cwd), env={**environment, "IPYTHONDIR": folder})
        client = manager.client()
        try:
            client.start_channels(hb=False)
            client.wait_for_ready(timeout=120)
            yield Kernel(manager, client)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
