"""The built distributions, dependency resolution, the lock file and shell completion."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import squall
from project_paths import ROOT
from squall.config.example_registry import list_example_paths
from squall.planning.loader import load_plan

UV_COMMAND = [sys.executable, "-m", "uv"]
CLEAN_ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}


def check_output(*command, expected_code=0, env=CLEAN_ENVIRONMENT, cwd=None):
    """Assert that `command` exits with `expected_code`. Return its stdout if that is 0, and otherwise its stderr."""
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, cwd=cwd)
    assert process.returncode == expected_code, process.stderr
    return process.stderr if expected_code else process.stdout


def resolve_wheels(*options):
    """Return the pins that uv resolves for pyproject.toml with `options`, without source distributions."""
    return check_output(*UV_COMMAND, "pip", "compile", "--only-binary", ":all:", *options, "pyproject.toml", cwd=ROOT)


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    """Arguments for `pip install`, by format. They are built from the working tree, with its uncommitted changes."""
    root = tmp_path_factory.mktemp("distributions")
    source = root / "source"
    for name in check_output("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    for arguments in (["init"], ["add", "."], ["commit", "--message=Snapshot"]):
        check_output("git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments, cwd=source)
    check_output(*UV_COMMAND, "--quiet", "build", "--sdist", "--wheel", "--out-dir", root, source)
    return {"wheel": next(root.glob("*.whl")), "sdist": next(root.glob("*.tar.gz")), "git": f"git+{source.as_uri()}"}


@pytest.mark.slow
@pytest.mark.parametrize("distribution_format", ["wheel", "sdist", "git"])
def test_distribution_installs_into_a_clean_virtualenv_and_runs(distributions, distribution_format):
    check_output(sys.executable, "-m", "venv", "clean")
    python, executable = Path("clean/bin/python").absolute(), Path("clean/bin/squall").absolute()
    check_output(python, "-m", "pip", "install", "--no-compile", distributions[distribution_format])

    check_output(executable, "run", "microgrid", "--out", "main")
    assert squall.Result.open("main").summary["gap_closed"] > 0.9
    assert "microgrid" in Path("main/report.html").read_text("utf-8")
    check_output(executable, "sweep", "average", "network.loss=0%,30%", "--out", "sweep")
    assert Path("sweep/report.html").exists()

    example_listing = check_output(executable, "examples")
    for name in list_example_paths():
        assert name in example_listing
        if load_plan(name, check_data=False).extras:
            assert "pip install 'squall[" in check_output(executable, "run", name, expected_code=2)
        else:
            check_output(executable, "run", name, "stop={rounds: 20}", "--out", name)
            assert squall.Result.open(name).status == "finished"
    assert "pip install 'squall[ray]'" in check_output(executable, "run", "microgrid", "--on", "ray", expected_code=2)

    (site_packages,) = Path("clean").glob("lib/*/site-packages")
    packaged_schema = json.loads((site_packages / "squall/experiment.schema.json").read_text("utf-8"))
    assert json.loads(check_output(executable, "schema")) == packaged_schema

    Path("script.py").write_text("import squall\n\nsteps: str = squall.run('microgrid').steps\n")
    mypy_command = [sys.executable, "-m", "mypy", "--python-executable", python, "script.py"]
    mypy_output = subprocess.run(mypy_command, capture_output=True, env=CLEAN_ENVIRONMENT).stdout
    assert b'expression has type "int", variable has type "str"' in mypy_output
    assert b"Found 1 error" in mypy_output


@pytest.mark.slow
@pytest.mark.parametrize("python_version", ["3.11", "3.12", "3.13"])
def test_base_install_resolves_to_wheels_without_torch_on_aarch64(python_version):
    # glibc 2.36 is that of Debian 12, on which Raspberry Pi OS is based.
    pins = resolve_wheels("--python-version", python_version, "--python-platform", "aarch64-manylinux_2_36")
    assert "grpcio==" in pins
    assert "torch==" not in pins


@pytest.mark.slow
def test_base_install_resolves_to_wheels_on_aarch64_with_glibc_2_31():
    for python_version in ("3.11", "3.13"):
        pins = resolve_wheels("--python-version", python_version, "--python-platform", "aarch64-manylinux_2_31")
        assert "grpcio==" in pins


@pytest.mark.slow
@pytest.mark.parametrize("python_version", ["3.11", "3.12", "3.13"])
def test_lock_file_pins_every_transitive_dependency(python_version):
    options = ["--all-extras", "--group", "dev", "--constraints", "requirements.lock", "--no-header", "--no-annotate"]
    pins = resolve_wheels("--python-version", python_version, *options).split()
    assert pins
    assert set(pins) <= set((ROOT / "requirements.lock").read_text().split())


def test_lock_file_satisfies_every_requirement_and_contains_no_urls():
    pins = [Requirement(line) for line in (ROOT / "requirements.lock").read_text().splitlines()]
    assert not any(pin.url for pin in pins)
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    project, dev_group = pyproject["project"], pyproject["dependency-groups"]["dev"]
    groups = [project["dependencies"], *project["optional-dependencies"].values(), dev_group]
    for requirement in (Requirement(line) for group in groups for line in group):
        versions = [str(pin.specifier)[2:] for pin in pins if pin.name == canonicalize_name(requirement.name)]
        assert versions, f"{requirement}: run `make lock`"
        assert all(map(requirement.specifier.contains, versions)), f"{requirement}: run `make lock`"


@pytest.mark.parametrize(("prefix", "expected_completion"), [("squall sw", "sweep"), ("squall run --ou", "--out")])
def test_bash_completes_commands_and_options(prefix, expected_completion):
    script = f"""
        source <(_SQUALL_COMPLETE=source_bash squall)
        COMP_WORDS=({prefix}) COMP_CWORD={prefix.count(" ")}
        $(complete -p squall | grep -o '_squall[a-z_]*') squall
        echo "${{COMPREPLY[@]}}"
    """
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert check_output("bash", "-ec", script, env=os.environ | {"PATH": search_path}).split() == [expected_completion]
