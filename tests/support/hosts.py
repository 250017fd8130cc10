"""Several hosts on this machine, each with a network namespace and a folder of its own."""

import shlex
import shutil
import subprocess

import psutil
import pytest

from tests.support.helpers import alive, wait_for

SERVER = "10.77.0.1"


class Hosts:
    """A veth pair joins each to the first, which is the server. `folder/NAME` is that host's."""

    def __init__(self, folder, names):
        tools = all(shutil.which(name) for name in ("nginx", "ip", "nsenter", "unshare"))
        if not tools or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
            pytest.skip("needs nginx, iproute2, and the right to make namespaces")
        self.folder, self.started, self._spaces, server = folder, [], {}, names[0]
        for name in names:
            holder = self._spaces[name] = subprocess.Popen(["unshare", "--net", "sleep", "3000"])
            self.started.append(holder)
            wait_for(lambda holder=holder: psutil.Process(holder.pid).name() == "sleep")
            self._ip(name, "link set lo up")
        self._ip(server, f"address add {SERVER}/32 dev lo")
        for n, name in enumerate(names[1:], 1):
            peer = f"peer name wan netns {self._spaces[name].pid}"
            self._ip(server, f"link add to{n} type veth {peer}", f"link set to{n} up")
            self._ip(server, f"address add 10.77.{n}.1/24 dev to{n}")
            self._ip(name, f"address add 10.77.{n}.2/24 dev wan", "link set wan up")
            self._ip(name, f"route add {SERVER} via 10.77.{n}.1")

    def start(self, name, *command, **options):
        """It can see no other host's folder."""
        others = [self.folder / other for other in self._spaces if other != name]
        mounts = (f"mount -t tmpfs none {shlex.quote(str(p))} && " for p in others if p.exists())
        hidden = ["unshare", "--mount", "sh", "-c", "".join(mounts) + 'exec "$@"', "-", *command]
        self.started.append(subprocess.Popen(self._inside(name, *hidden), **options))
        return self.started[-1]

    def stop(self):
        """Gives the processes that outlive that."""
        running = [psutil.Process(p.pid) for p in self.started if p.poll() is None]
        family = [*running, *(child for p in running for child in p.children(recursive=True))]
        for process in running:
            process.resume()
            process.terminate()
        for process in self.started:
            process.wait(60)
        return [process for process in family if alive(process)]

    def _inside(self, name, *command):
        return list(map(str, ["nsenter", "--net", "-t", self._spaces[name].pid, *command]))

    def _ip(self, name, *commands):
        for command in commands:
            subprocess.run(self._inside(name, "ip", *command.split()), check=True)
