"""Extract and run the code blocks of a Markdown page."""

import os
import re
import subprocess
import sys
from pathlib import Path

VENV_ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def iterate_code_blocks(page):
    """Yield (language, file name, text) for each block. The name is from a leading `# NAME` comment, or None."""
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M):
        name_match = re.match(r"# ([\w-]+\.(?:py|yaml))\b", text)
        yield language, name_match and name_match[1], text


def write_files(page):
    """Write each named code block of `page` to the working directory."""
    for _, name, text in iterate_code_blocks(page):
        if name:
            Path(name).write_text(text)


def build_script(page):
    """Return all code blocks of `page` as the lines of one shell script."""
    lines = []
    for language, name, text in iterate_code_blocks(page):
        command = f"cat > {name}" if name else "python -"
        lines += text.splitlines() if language == "sh" else [f"{command} <<'END'\n{text}END"]
    return lines


def run_script(lines, environment=VENV_ENVIRONMENT):
    """Run `lines` in bash, assert that all succeed, and return the stdout."""
    process = subprocess.run(["bash", "-ec", "\n".join(lines)], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]
    return process.stdout
