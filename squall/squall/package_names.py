"""The import packages that make up squall."""

_SUFFIXES = ("agent", "core", "envs", "protos", "runtime", "server", "services")
SQUALL_PACKAGES = {"squall", *(f"squall_{suffix}" for suffix in _SUFFIXES)}
