"""A two-machine Ray cluster, emulated with Linux namespaces on a network without an external route.

Each machine has a separate IP address, PID namespace and temporary directory. User commands run on the head by default,
in a directory that is hidden from the Ray processes of both machines.
"""

import os
import shlex
import shutil
import signal
import site
import subprocess
import venv
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

import psutil

from commands import SQUALL_COMMAND

HEAD, WORKER, LAPTOP = "10.77.0.1", "10.77.0.2", "10.78.0.2"
ADDRESS, CLIENT_ADDRESS = f"{HEAD}:6379", f"ray://{HEAD}:10001"
_UNSHARE_OPTIONS = ["--net", "--pid", "--mount-proc", "--kill-child"]


class RayCluster(ExitStack):
    """A machine is identified by its IP address: HEAD, WORKER or LAPTOP."""

    def __init__(self, root):
        super().__init__()
        self.root, self.home, self.wheel_directory = root, root / "user", root / "wheels"
        for directory in (self.home, self.wheel_directory):
            directory.mkdir()
        # Ray clones its virtualenv to install `requirements`, so it gets an empty one with a .pth file to our packages.
        venv.create(root / "venv", symlinks=True)
        (site_packages,) = (root / "venv").glob("lib/*/site-packages")
        (site_packages / "parent.pth").write_text("\n".join(site.getsitepackages()))
        self.environment = os.environ | {
            "RAY_ADDRESS": ADDRESS,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": b"for this test".hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
        }
        self._init_processes, self._commands = {}, []

    def start_head(self):
        self._create_namespaces(HEAD, ["unshare", "--map-root-user"])
        self._run_shell(HEAD, f"ip link add lan type bridge; ip address add {HEAD}/24 dev lan; ip link set lan up")
        self._start_laptop()
        self._start_ray(HEAD, "--head", "--include-dashboard=false", "--ray-client-server-port=10001")

    def start_worker(self):
        self._add_machine(WORKER, "cable", "ip link set cable master lan up")
        self._start_ray(WORKER, f"--address={ADDRESS}")

    def _start_laptop(self):
        """Add a machine without Ray. It can connect to the head, but the worker has no route to it."""
        self._add_machine(LAPTOP, "wifi", "ip address add 10.78.0.1/24 dev wifi; ip link set wifi up")
        self._run_shell(LAPTOP, "ip route add 10.77.0.0/24 via 10.78.0.1")

    def kill_worker(self):
        """Emulate a power failure: the link is deleted first, so the head receives no TCP reset."""
        self._run_shell(HEAD, "ip link delete cable")
        self._init_processes.pop(WORKER).kill()

    def has_worker(self):
        return WORKER in self._init_processes

    def list_node_processes(self, machine):
        """Return the processes of the squall nodes that run on `machine`."""
        return [
            process
            for process in self._init_processes[machine].children(recursive=True)
            if "--exit-on-stdin-close" in (process.as_dict(["cmdline"])["cmdline"] or ())
        ]

    def list_bundle_directories(self):
        """Return the directories into which the running machines have unpacked the user's files."""
        return [
            directory
            for machine in self._init_processes
            for directory in self.get_temporary_directory(machine).glob("squall-*")
        ]

    def resolve_ray_path(self, machine, path):
        """Return the path at which this process can access `path` of Ray's mount namespace on `machine`."""
        children = self._init_processes[machine].children()
        (raylet,) = [child for child in children if child.as_dict(["name"])["name"] == "raylet"]
        return Path(f"/proc/{raylet.pid}/root{path}")

    def get_temporary_directory(self, machine):
        return self.root / machine

    def start_command(self, *arguments, machine=HEAD, **variables):
        """Start a `squall` command on `machine`, in the working directory, with additional environment `variables`."""
        command = [*self._build_nsenter_command(machine), "env", f"--chdir={Path.cwd()}", *SQUALL_COMMAND, *arguments]
        environment = self.environment | {"TMPDIR": str(self.home)} | variables
        self._commands.append(subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True, env=environment))
        return self._commands[-1]

    def send_signal(self, process, signal_number):
        # `process` is nsenter, which does not forward signals.
        for child in psutil.Process(process.pid).children():
            child.send_signal(signal_number)

    def kill_commands(self):
        for process in self._commands:
            if process.poll() is None:
                self.send_signal(process, signal.SIGKILL)
                process.communicate()

    def _add_machine(self, machine, head_interface, head_script):
        """Create `machine` with a veth pair to `head_interface`, which `head_script` configures on the head."""
        # The machine shares the head's user namespace, so that a veth pair can span both network namespaces.
        head_pid = self._init_processes[HEAD].pid
        self._create_namespaces(machine, ["nsenter", "--user", f"--target={head_pid}", "unshare"])
        veth_script = f"ip link add {head_interface} type veth peer name lan netns {self._init_processes[machine].pid}"
        self._run_shell(HEAD, f"{veth_script}; {head_script}", namespaces=["--net"])
        self._run_shell(machine, f"ip address add {machine}/24 dev lan; ip link set lan up")

    def _create_namespaces(self, machine, unshare_command):
        # Ray's Unix sockets need a short path, hence /run. The namespaces exist until the script's stdin closes.
        script = "mount -t tmpfs none /run; ip link set lo up; echo; cat; exit"
        process = subprocess.Popen([*unshare_command, *_UNSHARE_OPTIONS, "sh", "-ec", script], stdin=PIPE, stdout=PIPE)
        self.enter_context(process)
        assert process.stdout.readline(), f"unshare cannot create the namespaces of {machine}"
        (self._init_processes[machine],) = psutil.Process(process.pid).children()

    def _start_ray(self, machine, *options):
        temporary_directory = self.get_temporary_directory(machine)
        shutil.rmtree(temporary_directory, ignore_errors=True)
        temporary_directory.mkdir()
        ray_command = [self.root / "venv/bin/python", "-m", "ray.scripts.scripts", "start", *options]
        ray_command += [f"--node-ip-address={machine}", "--num-cpus=1", f"--object-store-memory={200 << 20}"]
        ray_command += ["--temp-dir=/run/ray", "--disable-usage-stats"]
        script = f"mount -t tmpfs none {shlex.quote(str(self.home))}; {shlex.join(map(str, ray_command))}"
        variables = {"TMPDIR": temporary_directory, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": self.wheel_directory}
        # Without PYTHONPATH, a worker can import squall only if the driver uploads it.
        environment = {name: value for name, value in self.environment.items() if name != "PYTHONPATH"}
        with (self.root / f"{machine}.log").open("a") as log:
            command = [*self._build_nsenter_command(machine), "unshare", "--mount", "sh", "-ec", script]
            subprocess.run(command, env=environment | variables, stdout=log, stderr=log, check=True)

    def _run_shell(self, machine, script, namespaces=None):
        subprocess.run([*self._build_nsenter_command(machine, namespaces), "sh", "-ec", script], check=True)

    def _build_nsenter_command(self, machine, namespaces=None):
        namespaces = namespaces or ["--net", "--pid", "--mount"]
        return ["nsenter", f"--target={self._init_processes[machine].pid}", "--user", *namespaces]
