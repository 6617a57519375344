import pickle

from generated import job, replay


def test_like_ranks_are_grouped_in_a_job_of_1024():
    (finding,) = replay(1024, job(1024, odd=511)).findings("deadlocked")
    assert finding.ranks == (511,)
    assert "rank 511 disagrees with ranks 0-510, 512-1023" in finding.message
    assert len(finding.message.splitlines()) < 8


def test_the_finding_does_not_depend_on_which_rank_is_heard_first():
    together = list(job(4, odd=2))
    one_by_one = sorted(together, key=lambda pair: -pair[0])
    assert replay(4, together).findings("deadlocked") == replay(4, one_by_one).findings("deadlocked")


def test_what_is_remembered_does_not_grow_with_the_run():
    short, long = (len(pickle.dumps(replay(2, job(2, odd=1, steps=steps)))) for steps in (398, 12_736))
    assert long < 1.1 * short
