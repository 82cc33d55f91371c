import runpy
import shlex
import sys

import pytest

import cucssod
from cucssod.data.formats.coco_writer import encode_coco
from cucssod.data.synthetic import draw_dataset
from cucssod.engine.run_directory import RunDirectory
from tests.helpers import (
    LOW_THRESHOLD_SETTINGS,
    ROOT,
    TINY,
    TINY_CONFIG,
    TINY_OPTIONS,
    as_options,
    read_json,
    write_json,
)

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run_script


@pytest.mark.slow
def test_own_data(run_example, shapes, tmp_path, monkeypatch):
    train = cucssod.train
    shorter = TINY | {"minutes": None, "steps": 3}  # and with no weights to download
    monkeypatch.setattr(cucssod, "train", lambda *data, **options: train(*data, **options | shorter))
    run_example("own_data.py", shapes.labeled, shapes.pool)
    assert len(read_json(tmp_path / "runs" / "mine-labels.json")["images"]) == 24


@pytest.mark.slow
def test_own_filter(cli, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(EXAMPLES)
    monkeypatch.setattr(sys, "path", list(sys.path))
    options = ["--labeled", shapes.labeled, "--unlabeled", shapes.pool, "--out", tmp_path, "--steps", 3, *TINY_OPTIONS]
    result = cli(
        "train", *options, "--method", "own_filter:NoSlivers", *as_options(LOW_THRESHOLD_SETTINGS | {"max_aspect": 1.1})
    )
    assert result.exit_code == 0, result.stderr
    last = RunDirectory(tmp_path).read_metrics()[-1]
    assert 0 < last["pseudo/aspect"] < last["pseudo/cuc"]


@pytest.mark.slow
def test_coco_protocol(run_example, tmp_path, capsys):
    for seed, (name, count) in enumerate({"train2017": 100, "val2017": 3}.items()):
        (path := tmp_path / "coco" / "annotations" / f"instances_{name}.json").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_coco(draw_dataset(tmp_path / "coco" / name, count, seed), path))
    (tmp_path / "short.toml").write_text(TINY_CONFIG.read_text().replace(" = 8\n", " = 2\n") + "[budget]\nsteps = 1")
    run_example("coco_protocol.py", "coco", "out", "--config", "short.toml")
    assert len(list(tmp_path.glob("out/instances_train2017.[1-5]@*/summary.json"))) == 15
    assert [line.split("%")[0] for line in capsys.readouterr().out.splitlines()] == [" 1", " 5", "10"]


@pytest.mark.parametrize(
    ("name", "expected"), [("partial", (180_000, 8, 32, 4, 0.01, 500)), ("full", (720_000, 32, 32, 2, 0.01, 500))]
)
@pytest.mark.slow
def test_soft_teachers_own_recipes(name, expected, shapes, tmp_path):
    file = EXAMPLES / "configs" / f"soft-teacher-{name}.toml"
    run = cucssod.config(config=file)
    warmup = round(run.optimizer.warmup * run.budget.steps)
    assert (
        run.budget.steps,
        run.batch.labeled,
        run.batch.unlabeled,
        run.pseudo.weight,
        run.optimizer.rate,
        warmup,
    ) == expected

    small = {"name": "test_resnet", "pretrained": False}
    settings = {"model": {"backbone": small, "pyramid": {"width": 8}, "roi": {"width": 8, "samples": 16}}}
    result = cucssod.train(shapes.labeled, shapes.pool, out=tmp_path, config=file, settings=settings, steps=1, size=32)
    assert (result.method, result.steps) == ("soft-teacher", 1)


@pytest.mark.slow
def test_gpu_benchmark_also_runs_on_a_cpu(run_example, shapes, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES / "benchmarks")
    run_example("benchmarks/gpu.py", shapes.labeled, shapes.pool, "--device", "cpu", "--size", 32, "--steps", 2)
    assert "| Soft Teacher on torchvision |" in capsys.readouterr().out


def test_recipe_benchmark_resumes_and_rejects_runs_with_other_settings(
    run_example, shapes, trained, tmp_path, monkeypatch, capsys
):
    monkeypatch.syspath_prepend(EXAMPLES / "benchmarks")
    (data := tmp_path / "shapes").mkdir()
    for name, source in {"labeled-5": "labeled", "unlabeled-5": "pool", "train": "pool", "val": "val"}.items():
        coco = read_json(shapes.root / f"{source}.json")
        images = [image | {"file_name": str(shapes.root / source / image["file_name"])} for image in coco["images"]]
        write_json(data / f"{name}.json", coco | {"images": images})
    (tmp_path / "table.toml").write_text(
        f"start = {{ options = '--method supervised --init {trained.run}' }}\nonward = {{ init = 'start' }}"
    )
    options = shlex.join(map(str, [*TINY_OPTIONS, "--set", "optimizer.rate=1e-9", "--steps"]))
    command = ("benchmarks/recipes.py", "table.toml", data, "--out", "out", "--seeds", 1, "--jobs", 2, "--options")
    run_example(*command, f"{options} 2")
    printed = capsys.readouterr().out
    score = cucssod.evaluate(tmp_path / "out" / "shapes-5" / "onward-0", shapes.val, device="cpu").map
    assert score > 0.2 and f"| onward | {100 * score:.1f} |" in printed and "| shapes | onward |" in printed
    run_example(*command, f"{options} 2")
    assert capsys.readouterr().out == printed
    with pytest.raises(SystemExit, match="another --out"):
        run_example(*command, f"{options} 3")
