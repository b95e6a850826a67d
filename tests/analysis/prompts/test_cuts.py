import random

from nbkit.analysis.prompts.cuts import stretches


def test_the_kept_stretches_are_the_cut_and_one_gap_is_shown_where_it_is():
    rng = random.Random(0)
    for _ in range(200):
        whole = rng.sample(range(100), 30)
        start, stop = sorted(rng.sample(range(31), 2))
        expected = [(whole[:start], True), (whole[start:stop], False), (whole[stop:], True)]
        assert stretches(whole, whole[:start] + whole[stop:]) == [part for part in expected if part[0]]
        whole, cut = (rng.choices(range(2), k=size) for size in (30, start))
        assert [token for ids, is_kept in stretches(whole, cut) if is_kept for token in ids] == cut
