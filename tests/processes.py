"""Running code in a new Python process."""

import gc
import importlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def environment(**changes):
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | changes


def run_python(code, *arguments, status=0, **variables):
    command = [sys.executable, "-c", f"import gc; gc.disable()\n{code}", *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done.stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


COMMAND = "import sys; from emdr2_hf.cli.main import main; sys.exit(main(sys.argv[1:]))"
_CONTEXT = multiprocessing.get_context("forkserver")
_OURS = [f"emdr2_hf.{name}" for name in ("cli.main", "metrics.wrappers", "training.trainer", "adapters.pipeline")]
_MODELS = [f"transformers.models.{name}.modeling_{name}" for name in ("bert", "t5")]
# Nothing here may start CUDA, which a forked process could then not use.
_CONTEXT.set_forkserver_preload([*_OURS, *_MODELS, "tiny", "faiss", "peft", "pytest"])


class Child:
    """Like `run_python`, but it starts at once, from a server that has the package imported."""

    def __init__(self, code, *arguments, **variables):
        self._logs = [tempfile.NamedTemporaryFile("r") for _ in range(2)]  # noqa: SIM115
        logs = [log.name for log in self._logs]
        self.process = _CONTEXT.Process(target=_run, args=(code, list(map(str, arguments)), variables, logs))
        self.process.start()

    def wait(self, status=0, errors=True):
        """Check the exit status, and return what was printed: the output, and then any errors."""
        self.process.join(240)
        found = self.process.exitcode
        self.process.kill()
        out, err = (log.read() for log in self._logs)
        assert found == status, out[-2000:] + err[-3000:]
        return out + err * errors


def ranks(count, code, *arguments):
    """Processes with the variables that torchrun sets."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    shared |= {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "CUDA_VISIBLE_DEVICES": ""}
    return [Child(code, *arguments, RANK=rank, LOCAL_RANK=rank, **shared) for rank in range(count)]


def _run(code, arguments, variables, logs):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a suite in the background of a shell ignores it
    gc.freeze()
    import faiss
    import torch

    torch.set_num_threads(1)
    faiss.omp_set_num_threads(1)
    os.environ.update({name: str(value) for name, value in variables.items()})
    for settings in ("huggingface_hub.constants", "datasets.config") if "HF_HOME" in variables else ():
        importlib.reload(sys.modules[settings])
    for stream, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.argv = ["child", *arguments]
    exec(code, {})
