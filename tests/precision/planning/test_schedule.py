from autoprec.core.plan.plan import Estimate
from autoprec.precision.planning.schedule import alarming_growth, interval, usual_interval


def test_checks_are_rarer_where_fp32_costs_more():
    small, large = (usual_interval(Estimate("T4", 1.0, fp32_cost, 1.0)) for fp32_cost in (1.0, 5.0))
    assert 100 < small < large < 2000


def test_a_check_comes_sooner_when_the_error_is_near_the_tolerance_or_rising():
    steady, near = (interval(800, 0.05, error, error, 800) for error in (0.002, 0.045))
    rising = interval(800, 0.05, 0.02, 0.002, 800)
    assert steady == 800
    assert near <= 200
    # At that rate it would reach the tolerance after 318 steps.
    assert rising < 318


def test_two_warm_up_batches_are_no_trend():
    assert interval(800, 0.05, 0.01, 0.001, 1) == 800


def test_less_growth_is_alarming_near_the_tolerance():
    assert alarming_growth(0.05, 0.0) == alarming_growth(0.05, 0.001) > alarming_growth(0.05, 0.04) > 1
