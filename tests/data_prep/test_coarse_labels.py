"""Which of a set's classes are higher taxa, and how their images are shared out."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from longtail.data_prep.dataset.coarse_labels import CoarseLabels, classes_that_begin_others
from longtail.data_prep.dataset.taxonomy import Lineages

SPECIES = {
    "Quercus_robur": ("Quercus", "Fagaceae"),
    "Quercus_ilex": ("Quercus", "Fagaceae"),
    "Fagus_sylvatica": ("Fagus", "Fagaceae"),
    "Rosa_canina": ("Rosa", "Rosaceae"),
}
CLASSES = [*SPECIES, "Quercus", "quercus_sp.", "Fagus", "Fagaceae", "moss"]
TAXONOMY = Lineages("species", ["genus", "family"], SPECIES).taxonomy(CLASSES)


def test_a_taxon_is_coarse_only_if_it_holds_classes_with_images():
    assert CoarseLabels(TAXONOMY, CLASSES, [1] * 9).levels.tolist() == [0, 0, 0, 0, 1, 1, 1, 2, 0]
    without_beech = CoarseLabels(TAXONOMY, CLASSES, [30, 10, 0, 1, 8, 0, 10, 5, 2])
    assert without_beech.counts.tolist() == [30 + 6 + 3, 10 + 2 + 1, 0, 1, 0, 0, 10 + 1, 0, 2]
    assert not CoarseLabels(None, CLASSES, [1] * 9).levels.any()


@given(st.lists(st.integers(0, 20), min_size=9, max_size=9), st.integers(0, 99))
def test_every_stand_in_is_a_trained_member_of_its_taxon(counts, seed):
    coarse = CoarseLabels(TAXONOMY, CLASSES, counts)
    labels = np.random.default_rng(seed).permutation(np.repeat(range(9), counts))
    stand_ins, levels = coarse.stand_ins(labels), coarse.levels[labels]
    assert np.bincount(stand_ins, minlength=9).tolist() == coarse.counts.tolist()
    assert (coarse.ancestors[levels, stand_ins] == coarse.ancestors[levels, labels]).all()
    assert not coarse.levels[stand_ins].any() and np.array(counts)[stand_ins].all()


def test_a_name_that_begins_others_is_found():
    begun = classes_that_begin_others([*CLASSES, "Ros", "Acer sp.", "Acer"])
    assert begun == {"Quercus": "Quercus_robur", "quercus_sp.": "Quercus_robur", "Fagus": "Fagus_sylvatica"}
