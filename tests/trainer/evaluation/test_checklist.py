"""`--only`, on logits and on the files that people have."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from longtail import UserError
from longtail.data_prep.dataset.taxonomy import Taxonomy
from longtail.trainer.evaluation.priors import choose_prior
from longtail.trainer.evaluation.readout import Readout, answering
from tests.trainer.evaluation.synthetic import metadata_of

SPECIES = ["Morus_alba", "Morus_nigra", "Morus_bassanus", "Ficus_carica", "Tyto_alba", "Sorex_araneus"]
GENERA = ["Morus (Plantae)", "Morus (Plantae)", "Morus (Animalia)", "Ficus", "Tyto", "Sorex"]
KINGDOMS = ["Plantae", "Plantae", "Animalia", "Plantae", "Animalia", "Animalia"]
TAXONOMY = Taxonomy.of("species", ["genus", "kingdom"], list(zip(GENERA, KINGDOMS, strict=True)))
MODEL = metadata_of([9, 7, 5, 3, 2, 0], SPECIES).model_copy(update={"taxonomy": TAXONOMY})


def allowed(only, model=MODEL):
    return np.flatnonzero(answering(model, None, None, only).checklist).tolist()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Morus alba\nTyto alba\nPica pica\n", [0, 4]),
        ("\ufeff# Seen in 2026\r\nmorus_alba\r\n\r\nTyto alba (Scopoli, 1769)\r\n", [0, 4]),
        ("Morus alba L.\nFicus carica subsp. rupestris\nMorus nigra alba", [0, 3]),
        ("Morus alba, Tyto alba", [0, 4]),
        ("Ficus\nTyto sp.", [3, 4]),
        ("Morus", [0, 1, 2]),
        ("Morus (Animalia)\nFicus", [2, 3]),
        ("Animalia", [2, 4]),
        ("Birds and trees\nkingdom;genus;species\nPlantae;Morus;Morus rubra\nAnimalia;Tyto;Tyto alba", [4]),
        ("Plantae\tMorus\tMorus rubra\nPlantae\tFicus\tFicus elastica\nAnimalia\tTyto\tTyto alba", [4]),
    ],
)
def test_a_list_of_species_or_higher_taxa(tmp_path, content, expected):
    (tmp_path / "list.txt").write_bytes(content.encode())
    assert allowed(tmp_path / "list.txt") == expected


def test_unknown_names_are_counted_and_a_list_of_nothing_else_is_refused(capsys, tmp_path):
    assert allowed(["Tyto alba", "Pica pica", "Sorex araneus"]) == [4]
    assert "allows 1 of the model's 5 classes. Passed over 2 names" in capsys.readouterr().err
    (table := tmp_path / "list.csv").write_text("genus,species\nMorus,Morus rubra\nFicus,Ficus elastica")
    for only in (table, []):
        with pytest.raises(UserError, match="names none of the classes"):
            allowed(only)
    with pytest.raises(UserError, match="only with a --taxonomy"):
        allowed(["Morus"], metadata_of([9, 7, 5, 3, 2, 0], SPECIES))
    with pytest.raises(UserError, match="no answer is left"):
        Readout(answering(MODEL, None, None, ["Tyto"]), choose_prior({"Morus_alba": 1}, MODEL))


@given(st.sets(st.integers(0, 4), min_size=1), st.sampled_from([None, "balanced"]), st.integers(0, 99))
def test_the_listed_classes_keep_their_ratios(listed, prior, seed):
    model = MODEL if prior else MODEL.model_copy(update={"prior": None})
    logits = torch.from_numpy(np.random.default_rng(seed).normal(0, 5, (3, 5)))
    readout = Readout(answering(model, None, None, [SPECIES[label] for label in listed]), prior)
    expected = softmax(Readout(model, prior)(logits).numpy(), 1) * np.isin(range(5), list(listed))
    np.testing.assert_allclose(readout(logits).softmax(1), expected / expected.sum(1, keepdims=True), atol=1e-9)
    assert readout.possible_classes == len(listed)
