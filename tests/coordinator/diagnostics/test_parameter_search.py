from hypothesis import given
from hypothesis import strategies as st

from coordinator.diagnostics.parameter_search import counts, efforts, first_enough
from latefleet import SearchSettings


@given(st.integers(1, 50), st.integers(1, 5000), st.integers(1, 16), st.integers(0, 6000))
def test_the_first_value_is_found_without_trying_far_past_it(low, high, steps, needed):
    values, tried = counts(low, high, steps), []
    assert (values[0], values[-1]) == (low, max(low, high))
    found = first_enough(values, lambda value: tried.append(value) or value >= needed, steps)
    assert found == next((value for value in values if value >= needed), None)
    assert max(tried) <= 2 * max(needed, low) + steps


def test_every_effort_is_a_valid_setting():
    values = [SearchSettings(effort=effort).effort for effort in efforts(0.01, 16)]
    assert (values[0], values[-1]) == (0.01, 100)
