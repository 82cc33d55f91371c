import pytest

from cucssod.data.formats.class_list import read_class_list
from cucssod.errors import InputError


def parse_text(directory, text, suffix="txt"):
    (path := directory / f"classes.{suffix}").write_text(text, encoding="utf-8")
    return read_class_list(path)


def get_names_by_id(entries):
    return {entry.id: entry.name for entry in entries}


@pytest.mark.parametrize("suffix", ["txt", "csv"])
@pytest.mark.parametrize(
    "text",
    [
        "# my classes\n#\nroad\ntraffic light\nM8",
        "// exported today\n\nroad  # paved\n# vertical\ntraffic light\nM8\n\n",
        "class name\nroad\ntraffic light\nM8",
        "Street survey\n\nclass name\nroad\ntraffic light\nM8",
        "```text\nroad\ntraffic light\nM8\n```",
        "ClassName\nroad\ntraffic light\nM8",
        "Classes:\n\nroad\ntraffic light\nM8",
        "Street survey\n=====\nroad\ntraffic light\nM8",
        "My classes\n0 road\n1 traffic light\n2 M8",
        "Street survey\n0,road\n1,traffic light\n2,M8",
        "id name\n0 road\n1 traffic light\n2 M8",
        "names:\n  0: road\n  1: traffic light\n  2: M8",
        "0. road\n1. traffic light\n2. M8",
        "0) road\n1) traffic light\n2) M8",
        "0 - road\n1 - traffic light\n2 - M8",
        "road = 0\nM8 = 2\ntraffic light = 1",
        "road 0\ntraffic light 1\nM8 2",
        "road\t0\ntraffic light\t1\nM8\t2",
        "- road\n- traffic light\n- M8",
        "road, traffic light, M8",
        "0: road, 1: traffic light, 2: M8",
        "names: ['road', 'traffic light', \"M8\"]",
        '[\n  "road",\n  "traffic light",\n  "M8"\n]',
        "category,name,id\nflat,road,0\npart,M8,2\nsign,traffic light,1",
        "No;Class;Pixel Value;Pixels\n1;road;0;900\n2;traffic light;1;20\n3;M8;2;7",
        "name,count\nroad,900\ntraffic light,20\nM8,7",
        "group,class name\nflat,road\nsign,traffic light\npart,M8",
        ",name\n0,road\n1,traffic light\n2,M8",
    ],
)
def test_headers_comments_and_numbering_shift_no_class(text, suffix, tmp_path):
    entries, alternative, _ = parse_text(tmp_path, text, suffix)
    assert (get_names_by_id(entries), alternative) == ({0: "road", 1: "traffic light", 2: "M8"}, ())


@pytest.mark.parametrize(
    "names",
    [
        ["grade 0", "grade 1", "grade 2"],
        ["crack 0", "crack 1", "spall 0", "spall 1"],
        ["healthy", "grade 0", "grade 1"],
        ["0 deg", "90 deg", "180 deg"],
        ["1 euro", "2 euro", "10 cent"],
        ["0.5 l", "1.5 l"],
        ["speed 30", "route 66"],
        ["0", "1", "10", "2"],
        ["0-cat", "1-dog"],
        ["C#", "#1 bolt", "bolt #2"],
        ["#", *"0123456789", ",", "]"],
        ["r", "g", "b"],
        ["class 1", "class 2"],
        ["label"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus"],
    ],
)
def test_names_that_contain_numbers_or_symbols_are_unchanged(names, tmp_path):
    assert get_names_by_id(parse_text(tmp_path, "\n".join(names)).entries) == dict(enumerate(names))


def test_table_colors_follow_the_header_order(tmp_path):
    entries = parse_text(tmp_path, "name,B,G,R\nsky,255,128,0\nroad,1,2,3", "csv").entries
    assert [entry.color for entry in entries] == [(0, 128, 255), (3, 2, 1)]


def test_table_with_conflicting_id_columns_is_rejected(tmp_path):
    with pytest.raises(InputError, match="'id' and 'trainId' give different ids"):
        parse_text(tmp_path, "name,id,trainId\nroad,7,0\nsidewalk,8,1", "csv")


def test_title_and_quoted_empty_row_above_a_single_column_are_skipped(tmp_path):
    entries = parse_text(tmp_path, 'Survey\n""\nname\nroad\ncar', "csv").entries
    assert get_names_by_id(entries) == {0: "road", 1: "car"}


def test_table_cell_with_a_line_break_is_rejected(tmp_path):
    with pytest.raises(InputError, match="unclosed quote"):
        parse_text(tmp_path, 'name\n"traffic\nlight"\nroad', "csv")
