"""Write data folders for recipes.py on which unlabelled images could do harm.

    python awkward_sets.py DATA --out DIR

DATA holds signs/, safety/, bccd/ and clothes/. `bccd` is crowded and has ten labelled images, `helmets` is safety with
one class, and `mixed` is signs with a pool that is half fashion photos.
"""

import argparse
import json
from pathlib import Path

import cucssod

FILES = ("labeled-5", "unlabeled-5", "val")


def with_full_paths(path: Path, images: Path) -> dict:
    coco = json.loads(path.read_text())
    listed = [image | {"file_name": str((images / image["file_name"]).resolve())} for image in coco["images"]]
    return coco | {"images": listed, "cucssod": None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    helmets, mixed = (
        {name: with_full_paths(given.data / source / f"{name}.json", given.data / source) for name in FILES}
        for source in ("safety", "signs")
    )
    for coco in helmets.values():
        coco["categories"] = [category for category in coco["categories"] if category["name"] == "helmet"]
        first_category_id = coco["categories"][0]["id"]
        coco["annotations"] = [box for box in coco.get("annotations", []) if box["category_id"] == first_category_id]
    pool, source_images = (
        mixed["unlabeled-5"]["images"],
        sorted((given.data / "clothes" / "images").resolve().iterdir()),
    )
    pool += [
        {"id": -number, "file_name": str(source_image)}
        for number, source_image in enumerate(source_images[: len(pool)], 1)
    ]

    (fold,) = cucssod.split(given.data / "bccd", out=given.out / "splits", percents=[5]).splits
    (val,) = cucssod.split(f"{given.data / 'bccd'}:val", out=given.out / "splits", percents=[100]).splits
    paths = (fold.labeled, fold.unlabeled, val.labeled)
    bccd = {name: with_full_paths(path, given.data / "bccd") for name, path in zip(FILES, paths, strict=True)}
    for directory, files in {"bccd": bccd, "helmets": helmets, "mixed": mixed}.items():
        (given.out / directory).mkdir(parents=True, exist_ok=True)
        for name, coco in files.items():
            (given.out / directory / f"{name}.json").write_text(json.dumps(coco))


if __name__ == "__main__":
    main()
