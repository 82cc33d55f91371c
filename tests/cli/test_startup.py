import subprocess
import sys

import pytest

from tests.helpers import ROOT

SLOW_MODULES = ["av", "huggingface_hub", "matplotlib", "timm", "torch", "torchvision", "transformers"]
SCRIPT = """
import sys
from cucssod.cli.app import app

labels, out, *slow_modules = sys.argv[1:]
for arguments in (
    ["--help"],
    ["train", "--help"],
    ["config", "--device", "cpu"],
    ["config", "--task", "segmentation", "--preset", "gpu"],
    ["check", labels],
    ["split", labels, "--out", out, "--percent", "50"],
):
    assert not app(arguments, standalone_mode=False), arguments
    imported = sorted(sys.modules.keys() & slow_modules)
    assert not imported, (arguments, imported)
"""


@pytest.mark.slow
def test_commands_without_a_model_import_no_slow_module(shapes, tmp_path):
    command = [sys.executable, "-c", SCRIPT, shapes.labeled, tmp_path / "splits", *SLOW_MODULES]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
