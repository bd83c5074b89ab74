import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

TRAINER_SIDE = """
import sys
import liveweights
assert "torch" not in sys.modules
from liveweights import Publisher, Store
import liveweights.cli
print(sorted({"sglang", "ray", "transformers", "fastapi", "zmq", "trl", "torchrl"} & set(sys.modules)))
"""


def test_the_trainer_side_imports_no_server_and_no_framework():
    assert subprocess.check_output([sys.executable, "-c", TRAINER_SIDE], text=True) == "[]\n"


def test_the_wheel_has_every_module_and_the_typing_marker(tmp_path):
    source = shutil.copytree(ROOT / "python", tmp_path / "python", ignore=shutil.ignore_patterns("*.egg-info", "*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "import setuptools.build_meta as backend; backend.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        expected = {str(file.relative_to(source)) for file in source.rglob("*.py")}
        assert expected | {"liveweights/py.typed"} <= set(wheel.namelist())
