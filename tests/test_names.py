import re
from collections import Counter

from tests.helpers import ROOT


def test_no_class_name_is_defined_twice():
    files = [file for folder in ("common", "data_prep", "launch", "trainer") for file in (ROOT / folder).rglob("*.py")]
    names = Counter(name for file in files for name in re.findall(r"^class ([A-Z]\w*)", file.read_text(), re.MULTILINE))
    assert "Trainer" in names
    assert [name for name, count in names.items() if count > 1] == []
