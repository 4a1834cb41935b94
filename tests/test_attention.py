"""Attention improves on a plain FM where the context decides which pair matters."""

import pytest

from benchmarks.context import compare_with_fm


@pytest.mark.slow
def test_the_default_afm_beats_a_plain_fm_and_attends_to_the_pair_that_matters():
    afm, fm, attention = compare_with_fm(row_count=10_000)
    assert afm["logloss"] < fm["logloss"] - 0.01 and afm["auc"] > fm["auc"]
    assert attention["browsing"].idxmax() == ("user", "item")
    assert attention["campaign"].idxmax() == ("context", "item")
