"""Inspect and kill the processes that a launcher has started."""

import psutil


def is_alive(process):
    """Return whether the psutil `process` exists and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def find_child(launcher, arguments):
    """Return the child of the Popen `launcher` whose command line contains the string `arguments`."""
    return next(child for child in psutil.Process(launcher.pid).children() if arguments in " ".join(child.cmdline()))


def kill_process_tree(launcher):
    """Send SIGKILL to the Popen `launcher` and all its descendants."""
    root = psutil.Process(launcher.pid)
    descendants = root.children(recursive=True)
    for process in (root, *descendants):
        process.kill()
    launcher.wait()
    psutil.wait_procs(descendants, timeout=1)
