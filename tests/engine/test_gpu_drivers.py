import pytest
import torch

import cucssod
from cucssod.engine import device, gpu_drivers


@pytest.mark.parametrize(
    ("platform", "program", "device_file", "expected_preset"),
    [
        ("linux", None, "nvme0", "cpu"),
        ("linux", "/usr/bin/nvidia-smi", "nvme0", "gpu"),
        ("linux", None, "nvidiactl", "gpu"),
        ("linux", None, "kfd", "gpu"),
        ("darwin", None, "null", "gpu"),
    ],
)
def test_config_asks_torch_for_the_device_only_with_a_gpu_driver(
    platform, program, device_file, expected_preset, tmp_path, monkeypatch
):
    (tmp_path / device_file).touch()
    monkeypatch.setattr(gpu_drivers, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr("sys.platform", platform)
    monkeypatch.setattr("shutil.which", lambda name: program)
    monkeypatch.setattr(device, "choose_device", lambda name: torch.device("cuda"))
    assert cucssod.config().preset == expected_preset
