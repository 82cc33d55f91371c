import pytest
from PIL import Image

from cucssod.data.read import read_unlabeled
from cucssod.errors import InputError
from tests.videos import frame_cache  # noqa: F401

pytestmark = pytest.mark.usefixtures("frame_cache")


@pytest.mark.parametrize(
    ("name", "head", "message"),
    [
        ("clip.MOV", b"\xff\x00", "cannot be read as a video"),
        ("clip", b"\0\0\0\x20ftypisom\0\0\x02\0", "cannot be read as a video"),
        ("clip.bin", b"RIFF\xa0\x91\0\0AVI LIST", "cannot be read as a video"),
        ("image.heic", b"\0\0\0\x18ftypheic\xff", "Convert it to JPEG"),
        ("data.tar.gz", b"\x1f\x8b\x08", "Extract it"),
        ("weights.pt", b"\x80\x02\x8a", "not in a supported format"),
        ("boxes.csv", b"x,y\n1,2\n", "not in a supported format"),
    ],
)
def test_unsupported_file_is_described_by_its_type(name, head, message, tmp_path):
    (tmp_path / name).write_bytes(head)
    with pytest.raises(InputError, match=message):
        read_unlabeled(tmp_path / name)


def test_unreadable_video_in_an_image_directory_is_skipped(tmp_path, caplog):
    (tmp_path / "clip.mp4").write_bytes(b"\xff")
    with pytest.raises(InputError, match=r"clip\.mp4 cannot be read as a video"):
        read_unlabeled(tmp_path)
    Image.new("RGB", (8, 8)).save(tmp_path / "frame.jpg")
    assert read_unlabeled(tmp_path, "train").file_names == ["frame.jpg"]
    assert caplog.text.count("clip.mp4 cannot be read as a video") == 1
