from gpubench_ops.records import TOKENS_PER_S, Run, Status
from gpubench_ops.suites.gdn.suite import SUITE, GdnSettings
from tests import made

POINT = TOKENS_PER_S.at("pp1000")


def process(speed, noise, load_s):
    speeds = [speed * (1 + noise * step) for step in (-1.5, -0.5, 0, 0.5, 1.5)]
    run = Run(label="pp1000", status=Status.OK, wall_s=load_s + 5)
    return made.result(
        made.job(points=[POINT]), [1], measurements=[POINT.measured([speeds], runs=[0])], runs=[run]
    )


def samples_after(noise, load_s, settings=None, speeds=(1000,)):
    earlier = [process(speed, noise, load_s) for speed in speeds]
    return SUITE.settings_after(settings or GdnSettings(), [POINT], earlier).samples


def test_processes_that_differ_more_than_their_samples_explain_buy_no_more_of_them():
    assert samples_after(0.03, 30, speeds=(1000, 1005)) == samples_after(0.03, 30) > 10
    assert samples_after(0.03, 30, speeds=(1000, 1150)) == 3


def test_noisy_samples_and_a_slow_load_buy_more_samples():
    quiet, quick, slow = samples_after(0.001, 30), samples_after(0.02, 10), samples_after(0.02, 30)
    assert quiet == 3 < quick < slow < samples_after(0.2, 100) == 40


def test_two_noisy_processes_that_agree_by_luck_buy_no_more_sampling_than_a_load_takes():
    assert samples_after(0.1, 6, speeds=(1000, 1001)) == 6


def test_a_number_of_samples_that_the_config_chose_stays():
    assert samples_after(0.2, 30, GdnSettings(samples=2)) == 2
