"""Parsing the XML of the VOC and CVAT formats."""

import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from cucssod.errors import InputError
from cucssod.files import LARGE_FILE_BYTES, MAX_NESTING, read_bytes, read_head

HEAD_BYTES = 4096


def read_root_tag(path: Path) -> str:
    """Return the lowercase root tag, reading only the first HEAD_BYTES bytes."""
    head = read_head(path, HEAD_BYTES)
    tag = re.search(rb"<([A-Za-z]+)", re.sub(rb"(?s)<!--.*?-->", b"", head))
    return tag[1].decode().lower() if tag else ""


def read_xml(path: Path) -> Element:
    """Parse an XML file, with tags converted to lowercase and namespaces removed."""
    content = read_bytes(path, LARGE_FILE_BYTES // 4)
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise InputError(f"{path} declares XML entities, which labels do not need. Remove its DOCTYPE.")
    try:
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} is not valid XML ({error}). Fix it, or save it again as UTF-8.") from None
    level = [root]
    for _ in range(MAX_NESTING):
        for element in level:
            element.tag = element.tag.rpartition("}")[2].lower()
        if not (level := [child for element in level for child in element]):
            return root
    raise InputError(f"{path} is nested more than {MAX_NESTING} levels deep. Check that it is a label file.")
