"""With this folder on PYTHONPATH, mdsdi's code sees Windows' standard library, in every process that it starts.

Libraries see the real system: they have their own branches for Windows, which need its API.
"""

import builtins
import os
import signal
import sys
from contextlib import suppress

ABSENT_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios", "multiprocessing.forkserver"}
WINDOWS_SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM", "SIG_DFL", "SIG_IGN"}
ABSENT_FROM_SIGNAL = {name for name in dir(signal) if name.startswith("SIG")} - WINDOWS_SIGNALS
ABSENT_FROM_SIGNAL |= {"alarm", "pause", "pthread_kill", "pthread_sigmask", "setitimer"}
ABSENT_FROM_OS = set(
    "O_DIRECTORY O_NONBLOCK chown fdatasync fork geteuid getloadavg getuid killpg nice pread sched_getaffinity setsid "
    "statvfs sysconf uname wait".split()
)


class Reduced:
    """A module without some names, and with other values for others."""

    def __init__(self, module, absent=(), **values):
        vars(self).update(values, _module=module, _absent=absent)

    def __getattr__(self, name):
        if name in self._absent:
            raise AttributeError(f"module '{self._module.__name__}' has no attribute '{name}' on Windows")
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


def kill(pid, _number, real=os.kill):
    real(pid, signal.SIGKILL)  # Windows runs no handler


REDUCED = {
    "os": Reduced(os, ABSENT_FROM_OS, name="nt", kill=kill, cpu_count=lambda: 1),
    "signal": Reduced(signal, ABSENT_FROM_SIGNAL),
    "sys": Reduced(sys, platform="win32"),
}


def import_as_on_windows(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    if (globals or {}).get("__name__", "").partition(".")[0] != "mdsdi":
        return real(name, globals, locals, fromlist, level)
    if ABSENT_MODULES & {name, *(f"{name}.{part}" for part in fromlist or ())}:
        raise ModuleNotFoundError(f"No module named '{name}' on Windows", name=name)
    return REDUCED.get(name) or real(name, globals, locals, fromlist, level)


def open_files():
    """Those that this process has open, or mapped into its memory."""
    with open("/proc/self/maps") as maps:
        files = {line.split(maxsplit=5)[-1].strip() for line in maps}
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            files.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return files


refused_once = set()


def replace_as_on_windows(source, destination, real=os.replace, **options):
    """An open file can be neither moved nor replaced. A run's progress is open whenever its monitor looks."""
    paths = {os.path.realpath(source), os.path.realpath(destination)}
    being_read = os.path.basename(destination) == "progress.json" and destination not in refused_once
    refused_once.add(destination)
    if being_read or paths & open_files():
        raise PermissionError(13, "The file is being used by another process", str(destination))
    real(source, destination, **options)


builtins.__import__ = import_as_on_windows
os.replace = replace_as_on_windows
