"""Builds the nodes' Docker image from the squall packages that are installed in this environment."""

import hashlib
import importlib.metadata
import importlib.util
import json
import re
import tempfile
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import docker
import docker.errors
import platformdirs
from packaging.requirements import Requirement

from squall_core.errors import BadInput

PUBLIC_BASE_IMAGE = "python:3.12-slim"
_SOURCE_DIRECTORIES = ("protos", "core", "envs", "agent", "server", "services", "runtime", "squall")


def select_base_image(client: docker.DockerClient, extras: Collection[str]) -> str:
    """Return a local base image that `make base-image` built, or else PUBLIC_BASE_IMAGE."""
    candidates = ["squall-base:torch", "squall-base:light"] if "torch" in extras else ["squall-base:light"]
    return next((name for name in candidates if client.images.list(name)), PUBLIC_BASE_IMAGE)


def write_build_context(extras: Collection[str], requirements: Collection[str]) -> Path:
    """Return a cached build context with the repository's layout. Its directory name is a hash of its contents."""
    files = {
        "Dockerfile": (Path(__file__).parent.parent / "Dockerfile").read_bytes(),
        "pyproject.toml": _render_pyproject(extras, requirements),
    }
    for directory in _SOURCE_DIRECTORIES:
        spec = importlib.util.find_spec(directory if directory == "squall" else f"squall_{directory}")
        assert spec is not None
        package_directory = Path(str(spec.origin)).parent
        files |= {
            str(directory / path.relative_to(package_directory.parent)): path.read_bytes()
            for path in sorted(package_directory.rglob("*"))
            if path.is_file() and path.suffix != ".pyc"
        }
    cache_directory = platformdirs.user_cache_path("squall", ensure_exists=True)
    context = cache_directory / hashlib.sha256(repr(files).encode()).hexdigest()[:12]
    if not context.exists():
        with tempfile.TemporaryDirectory(dir=cache_directory) as temporary_directory:
            for name, content in files.items():
                (path := Path(temporary_directory, "context", name)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            with suppress(OSError):  # Another process has created the same context.
                Path(temporary_directory, "context").rename(context)
    return context


def format_image_name(context: Path, base_image: str) -> str:
    return f"squall:{context.name}-{re.sub(r'[^A-Za-z0-9.]+', '-', base_image)[-100:]}"


def is_image_current(client: docker.DockerClient, image: str, base_image: str) -> bool:
    """Return whether `image` exists locally and, if `base_image` does too, is built on its current layers."""
    try:
        layers = client.images.get(image).attrs["RootFS"]["Layers"]
    except docker.errors.ImageNotFound:
        return False
    with suppress(docker.errors.ImageNotFound):
        base_layers = client.images.get(base_image).attrs["RootFS"]["Layers"]
        return layers[: len(base_layers)] == base_layers
    return True


def build_image(client: docker.DockerClient, context: Path, base_image: str) -> None:
    try:
        client.images.build(
            path=str(context), tag=format_image_name(context, base_image), buildargs={"BASE": base_image}, forcerm=True
        )
    except (docker.errors.BuildError, docker.errors.APIError) as error:
        output = "".join(entry.get("stream", "") for entry in getattr(error, "build_log", ()))
        raise BadInput(
            f"cannot build the image on {base_image}: {error}\n{output[-1000:]}"
            "Check `image` and `requirements`. If this host cannot pull images or reach PyTorch's package "
            "index, run `make base-image` in squall's repository."
        ) from None


def _render_pyproject(extras: Collection[str], requirements: Collection[str]) -> bytes:
    """Return a pyproject.toml that lists the user's `requirements` and squall's dependencies with `extras`."""
    dependencies = sorted(requirements)
    for requirement in map(Requirement, importlib.metadata.requires("squall") or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in extras):
            requirement.marker = None
            dependencies.append(str(requirement))
    return f'[project]\nname = "squall"\nversion = "0"\ndependencies = {json.dumps(dependencies)}\n'.encode()
