"""The tests that take `some_job`, on the detectors."""

from tests.integration.test_faults import (  # noqa: F401
    test_a_dead_rank_is_named_and_the_launcher_restarts_the_job,
    test_a_signal_saves_and_the_run_resumes_exactly,
    test_a_signal_to_any_rank_stops_all_at_one_step,
)
from tests.integration.test_resume import (  # noqa: F401
    test_a_run_stopped_in_a_faster_mode_ends_bit_equal,
)
