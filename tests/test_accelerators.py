"""The GPU path. The first tests need no GPU; the others run wherever there is one."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import cucssod
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.engine.device import DeviceContext, choose_device, choose_precision
from cucssod.engine.distributed import DistributedContext
from cucssod.engine.ema import update_teacher
from cucssod.engine.optimizer import OptimizerWrapper
from cucssod.errors import InputError
from cucssod.loading.loader import TrainingBatches
from cucssod.methods.base import TrainingData
from cucssod.models.faster_rcnn import model as faster_rcnn
from cucssod.ops import selection
from tests.helpers import LOW_THRESHOLD_SETTINGS, TINY, build_tiny_method

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no Apple GPU")
ACCELERATORS = [pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]


def build_stage_and_batches(method, shapes, device):
    dataset = locate_images(read_labeled(shapes.labeled))
    stage = method.to(device).build_stages(TrainingData(dataset, dataset))[-1]
    return stage, TrainingBatches(stage.streams, method.settings.views, torch.device(device), (0,)).iter_from_step(0)


def test_keeping_the_padding_gives_the_same_losses_and_gradients(shapes, monkeypatch):
    method = build_tiny_method(
        **LOW_THRESHOLD_SETTINGS | {"pseudo.candidate_score": 0.203, "model.roi.dropout": 0, "model.roi.samples": 64}
    )
    for model in (method.teacher, method.student):
        model.roi_head.classifier.weight.data *= 5
    batch, parameters = next(build_stage_and_batches(method, shapes, "cpu")[1]), list(method.student.parameters())
    outcomes = []
    for padded in (False, True):
        monkeypatch.setattr(selection, "should_keep_padding", lambda tensor, padded=padded: padded)
        torch.manual_seed(1)
        losses = method.delegate.compute_losses(batch)
        used = [parameter for parameter in parameters if parameter.requires_grad]
        outcomes.append(
            (
                losses.terms,
                losses.metrics,
                torch.autograd.grad(sum(losses.terms.values()), used, materialize_grads=True),
            )
        )
    assert outcomes[0][1]["pseudo/used"] > 0
    assert_close(*outcomes, atol=1e-4, rtol=1e-3)


def test_per_step_teacher_reads_values_only_in_the_nms_of_its_detections(shapes, monkeypatch):
    """Meta tensors have no values, so any other read fails, as does a tensor left on the CPU."""
    calls = []

    def select_first_boxes(boxes, iou, limit):
        calls.append(limit)
        mask = boxes.mask[:, :limit]
        return torch.zeros_like(mask, dtype=torch.long), mask

    monkeypatch.setattr(faster_rcnn, "apply_batched_nms", select_first_boxes)
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind: False)  # it does not know meta
    method = build_tiny_method(**{"views.colors": ["identity"]})
    stage, batches = build_stage_and_batches(method, shapes, "meta")
    sum(method.delegate.compute_losses(next(batches)).terms.values()).backward()
    update_teacher(stage.get_ema_groups(1, 100))
    assert len(calls) == 1


@pytest.mark.parametrize(("fast_bf16", "expected"), [(True, "bf16"), (False, "fp32")])
def test_cpu_gets_bf16_only_with_the_instructions_for_it(fast_bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: fast_bf16)
    assert choose_precision("auto", torch.device("cpu")) == expected


@pytest.mark.parametrize(("capability", "expected"), [((9, 0), "bf16"), ((7, 5), "fp16"), ((6, 1), "fp32")])
def test_gpu_without_bf16_gets_fp16(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert choose_precision("auto", torch.device("cuda")) == expected


def mock_nvidia_gpu(monkeypatch, error, device_count=1):
    """Install an NVIDIA driver and `device_count` GPUs on which allocating a tensor raises `error`, if it is given."""
    create_ones = torch.ones

    def create_ones_on_gpu(*shape, device):
        if error:
            raise error
        return create_ones(*shape)

    monkeypatch.setattr(torch, "ones", create_ones_on_gpu)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: device_count)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("error", "device_count"),
    [
        (RuntimeError("The NVIDIA driver on your system is too old (found version 12020)."), 1),
        (RuntimeError("CUDA error: no kernel image is available for execution on the device\nDebugging hints"), 1),
        (torch.cuda.DeferredCudaCallError("CUDA call failed lazily at initialization"), 2),
        (RuntimeError("Error 803: system has unsupported display driver / cuda driver combination"), 0),
    ],
)
def test_unusable_gpu_gives_the_cpu_for_auto_and_an_input_error_for_cuda(error, device_count, monkeypatch, caplog):
    mock_nvidia_gpu(monkeypatch, error, device_count)
    cause = str(error).splitlines()[0]
    assert choose_device("cpu").type == "cpu" and not caplog.text
    assert choose_device("auto").type == "cpu" and f"({cause})" in caplog.text
    with pytest.raises(InputError, match="--device cpu") as raised:
        choose_device("cuda")
    assert f"({cause})" in str(raised.value)


def test_auto_selects_a_usable_gpu_and_ignores_a_hidden_one(monkeypatch, caplog):
    mock_nvidia_gpu(monkeypatch, None)
    assert choose_device("auto") == torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert choose_device("auto").type == "cpu" and not caplog.text


def test_one_rank_does_not_fall_back_to_the_cpu_while_others_may_have_a_gpu(monkeypatch):
    mock_nvidia_gpu(monkeypatch, RuntimeError("no kernel image"), device_count=2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(InputError, match=r"cuda:1 \(no kernel image\)"):
        choose_device("auto")


@pytest.mark.parametrize("device", ACCELERATORS)
@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
def test_accelerator_predicts_like_the_cpu_and_trains(device, precision, trained, shapes, tmp_path):
    hardware = {"device": device, "precision": precision}
    assert cucssod.evaluate(trained.run, shapes.val, **hardware).map == pytest.approx(trained.map, abs=0.03)
    options = TINY | hardware | {"init": trained.run, "steps": 60, "settings": {"optimizer.rate": 3e-4}}
    result = cucssod.train(shapes.labeled, shapes.pool, val=shapes.val, out=tmp_path, **options)
    assert result.pseudo_labels_used > 0 and result.map > trained.map - 0.1
    assert cucssod.pseudolabel(result.run, shapes.pool, out=tmp_path / "labels.json", **hardware).accepted > 0


@needs_cuda
@pytest.mark.parametrize(("method_name", "max_count"), [("supervised", 0), ("soft-teacher-cuc", 15)])
def test_cuda_step_has_few_host_synchronizations(method_name, max_count, shapes):
    method = build_tiny_method(method_name, **({} if method_name == "supervised" else LOW_THRESHOLD_SETTINGS))
    stage, batches = build_stage_and_batches(method, shapes, "cuda")
    updater = OptimizerWrapper(
        stage.updates[0], method.settings.optimizer, DeviceContext(torch.device("cuda"), "fp32", DistributedContext())
    )
    updater.step(next(batches), 1e-4)
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            updater.step(next(batches), 1e-4)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) <= max_count
