"""What a context adds to the logits."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longtail import UserError, context
from longtail.data_prep.images.circumstances import MISSING, Circumstances, cells_of, site_key
from longtail.data_prep.sources.records import Records
from longtail.data_prep.sources.tables.context_columns import ContextTitles
from longtail.trainer.evaluation.context import MOST_ODDS, Context, open_context
from longtail.trainer.evaluation.context_file import count_records
from tests.samples import write_csv
from tests.trainer.evaluation.synthetic import metadata_of


def at(latitude, longitude):
    return Circumstances(cell=int(cells_of(np.array(latitude, float), np.array(longitude, float))))


def learnt(names, **records):
    """Each keyword is a class, with its records' circumstances."""
    labels = np.repeat(range(len(records)), list(map(len, records.values())))
    circumstances = np.concatenate(list(records.values()))
    return Context(count_records(Records(list(records), labels, circumstances, ContextTitles())), names)


@pytest.mark.parametrize(
    ("query", "near", "far"),
    [
        (at(-17, 179.9), at(-17, -179.9), at(-17, 170)),
        (at(89.9, 0), at(89.9, 180), at(80, 0)),
        (at(-90, 10), at(-89.9, -120), at(-80, 10)),
        (Circumstances(week=0), Circumstances(week=51), Circumstances(week=12)),
        (Circumstances(site=site_key("a")), Circumstances(site=site_key("a")), Circumstances(site=site_key("b"))),
    ],
    ids=["date line", "north pole", "south pole", "new year", "site"],
)
def test_what_is_near_counts(query, near, far):
    [[ant, bee, cat]] = learnt(["ant", "bee", "cat"], ant=[near] * 50, bee=[far] * 50).terms([query])
    assert ant - bee > 2
    assert cat == 0


def test_the_season_follows_the_counting_formula():
    """The reference has a kernel of exp(8 cos Δ), scaled to a mean of 1, and five records as the prior."""
    random = np.random.default_rng(0)
    weeks = [np.arange(520) % 52, random.normal(10, 4, 30).astype(int) % 52, np.array([30, 31])]
    records = {name: [Circumstances(week=week) for week in own] for name, own in zip("abc", weeks, strict=True)}
    found = learnt(list("abc"), **records).terms([Circumstances(week=week) for week in range(52)]).numpy()
    for week, terms in enumerate(found):
        kernels = [np.exp(8 * np.cos(2 * np.pi * (own - week) / 52)) for own in weeks]
        expected = np.log([(own.sum() / np.concatenate(kernels).mean() + 5) / (len(own) + 5) for own in kernels])
        np.testing.assert_allclose(terms - terms[0], expected - expected[0], atol=0.25)


PLACES = st.builds(at, st.floats(-90, 90), st.floats(-180, 180))


@given(st.lists(PLACES, min_size=2, max_size=4), st.integers(1, 3000), st.integers(0, 51))
def test_terms_are_bounded_and_do_not_depend_on_the_batch(places, count, week):
    places = [place._replace(week=week) for place in places]
    model = learnt(["ant", "bee"], ant=[places[0]] * count, bee=places[1:], yak=[at(5, 5)] * 9)
    terms = model.terms([Circumstances(), *places, Circumstances(MISSING, MISSING, 3)])
    assert terms.abs().max() <= np.log(MOST_ODDS) + 1e-5
    assert not terms[[0, -1]].any()
    np.testing.assert_allclose(terms[1], model.terms(places[:1])[0], atol=1e-5)


def test_a_clear_photo_overrules_the_map_and_an_unvisited_place_adds_nothing():
    model = learnt(["ant", "bee"], ant=[at(50, 10)] * 9000, bee=[at(-30, 140)] * 9000)
    (ant, bee), nowhere = model.terms([at(50, 10), at(0, -120)])
    assert np.log(100) < ant - bee < np.log(0.999 / 0.001)
    assert not nowhere.any()


def test_merged_classes_share_their_records():
    records = {"ant": [at(50, 10)] * 20, "bee": [at(0, 60)] * 20, "cat": [at(-30, 140)] * 20}
    merged, places = learnt(list(records), **records), [own[0] for own in records.values()]
    merged.merge([0, 1, 0], 2)
    expected = learnt(["ant", "bee"], ant=records["ant"] + records["cat"], bee=records["bee"])
    np.testing.assert_allclose(merged.terms(places), expected.terms(places), atol=1e-5)


def test_the_file_gives_no_place_more_exactly_than_its_cell(tmp_path):
    def written(name, latitude, longitude):
        rows = [["species", "lat", "lon", "den"], ["Lynx lynx", latitude, longitude, "Secret cave"]]
        return context(write_csv(tmp_path / "r.csv", rows), site_column="den", out=tmp_path / name).read_bytes()

    assert written("a", 46.4, 7.001) == written("b", 46.599, 7.199) != written("c", 46.601, 7.199)
    assert b"ecret" not in (tmp_path / "a").read_bytes()
    assert open_context(tmp_path / "a", metadata_of([1, 1], ["Lynx_lynx", "bee"])).has_records.tolist() == [True, False]
    for file, problem in [("a", "no records of the model's classes"), ("r.csv", "Make one"), ("d", "no context file")]:
        with pytest.raises(UserError, match=problem):
            open_context(tmp_path / file, metadata_of([1, 1]))
