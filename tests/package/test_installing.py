import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def files_of(package):
    return {file.relative_to(package) for file in package.rglob("*.*") if "__pycache__" not in file.parts}


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_wheel_built_from_a_git_url_works_outside_the_checkout(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "ddp_notebook", source / "ddp_notebook")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=tests", "-c", "user.email=tests@localhost"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "A copy to install from"]):
        subprocess.run([*git, *command], check=True)
    pip = [sys.executable, "-m", "pip", "-q"]
    wheel = [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, f"git+{source.as_uri()}"]
    subprocess.run(wheel, check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", target, *tmp_path.glob("*.whl")], check=True)

    installed = files_of(target / "ddp_notebook")
    assert installed == files_of(source / "ddp_notebook")
    assert {".js", ".css"} <= {file.suffix for file in installed}
    questions = [sys.executable, ROOT / "tests/support/six_questions.py"]
    subprocess.run(questions, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(target)}, check=True)
