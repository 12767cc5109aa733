import openpyxl
import pytest

from longtail.common.errors import UserError
from longtail.trainer.evaluation.priors import choose_prior
from tests.trainer.evaluation.synthetic import metadata_of

CLASSES = ["ant", "honey bee", "7", "untrained"]
METADATA = metadata_of([5, 3, 1, 0], CLASSES)


def shares(tmp_path, text):
    (tmp_path / "mix.csv").write_bytes(text.encode())
    return choose_prior(tmp_path / "mix.csv", METADATA).shares


@pytest.mark.parametrize(
    "text",
    [
        "ant,1500\nhoney bee,250\n7,250",
        "\ufeffTraffic in 2026\r\n\r\nClass;Share\r\nANT ;0,75\r\nHoney  Bee;0,125\r\n7;0,125\r\nTotal;1\r\n",
        'count,class\n"1 500",ant\n250,honey bee\n250,7\n0,wasp',
        "id\tname\tcount\tshare\n1\tant\t6\t0.8\n2\thoney bee\t1\t0.1\n3\t7\t1\t0.1",
        "ant 6\nhoney bee 1\n7 1",
        "ant,75%",
        '{"ant": 6, "honey bee": 1, "7": 1}',
        "class,percent\nant,75",
        "class,share\nant,7.5e-1\n7,.125",
    ],
)
def test_tables_as_people_save_them(tmp_path, text):
    assert shares(tmp_path, text) == pytest.approx((0.75, 0.125, 0.125, 0))


def test_a_workbook(tmp_path):
    book = openpyxl.Workbook()
    for row in (("class", "count"), ("ant", 3), (7, 1)):
        book.active.append(row)
    book.save(tmp_path / "mix.xlsx")
    assert choose_prior(tmp_path / "mix.xlsx", METADATA).shares == pytest.approx((0.75, 0, 0.25, 0))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "none of the classes"),
        ("anr,3\nhoney bee,1", "Did you mean 'ant'"),
        ("ant,3\nuntrained,1", "no class 'untrained'"),
        ("ant,3\nAnt,1", "twice"),
        ("ant,-3\n7,1", "from 0 up"),
        ("ant,0", "no class a share"),
        ("ant,many\nhoney bee,1", "'ant' has 'many'"),
        ("class,count\nant,\nhoney bee,1", "'ant' has ''"),
        ("ant\nhoney bee", "column of counts"),
        ("class,2025,2026\nant,1,2\nhoney bee,3,4", "2 columns of numbers"),
        ("class,share\nant,0,75\nhoney bee,0,25", "more cells than the header"),
        ('ant,"1,500"\nhoney bee,250', "thousands or decimals"),
        ("ant,3\nhoney bee,1\npaper wasp,17", "no class 'paper wasp'"),
        ("ant;1.500\nhoney bee;250", "thousands or decimals"),
    ],
)
def test_a_table_that_cannot_be_meant_is_refused(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        shares(tmp_path, text)
