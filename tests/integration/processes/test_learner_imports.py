"""How a fresh interpreter resolves a learner's optional dependencies and its custom network."""

import subprocess
import sys

import pytest

from learner_experiments import build_neural_experiment
from project_paths import SUPPORT_DIRECTORY


def run_python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize(("module", "extra"), [("torch", "torch"), ("gymnasium", "gymnasium"), ("Box2D", "box2d")])
def test_missing_dependency_error_names_the_extra(module, extra):
    code = f"import sys; sys.modules[{module!r}] = None; from squall.cli import main; main()"
    process = run_python(code, "run", "lunar-lander")
    assert process.returncode == 2
    assert f"pip install 'squall[{extra}]'" in process.stderr


@pytest.mark.slow
def test_network_defined_in_a_script_is_resolved_by_identity_in_that_process_and_by_name_later():
    import_code = f"import sys, squall; sys.path.append({str(SUPPORT_DIRECTORY)!r}); import policy_networks"
    define_code, redefine_code = (
        f"def build_network(*spaces): return policy_networks.SmallPolicy(*spaces, {width})" for width in (8, 9)
    )
    experiment = build_neural_experiment("ppo", 1)
    train_code = f"squall.run({experiment!r} | {{'learner': {{'model': build_network}}}}, out='run')"
    load_code = "print(squall.load('run').module().policy.in_features)"

    processes = [
        run_python("\n".join([import_code, define_code, *statements, load_code]))
        for statements in ([train_code, redefine_code], [], [redefine_code])
    ]

    assert [process.stdout for process in processes] == ["8\n", "8\n", ""], processes
    assert "Make `learner.model` build the network that the run trained" in processes[2].stderr
