"""Local steps in each framework. The cases are in framework_local_steps.py.

They share their ranks, which fork from one import of the frameworks. Where it can, that launch gets
a network namespace of its own, whose loopback then counts only the job's bytes.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ranks

FRAMEWORKS = ["trainer", "accelerate", "lightning"]
COUNTING_BYTES = [f"leaves_the_link_idle-{each}" for each in FRAMEWORKS]
ON_TWO_RANKS = [
    *[f"matches_a_loop_by_hand_and_resumes_exactly-{each}" for each in FRAMEWORKS],
    *[f"chooses_its_rounds-{each}" for each in FRAMEWORKS],
    *[f"uses_auto_without_every-{each}" for each in FRAMEWORKS],
    *COUNTING_BYTES,
    "the_trainer_ends_synchronized_or_with_the_best_model",
    "the_trainer_exports_synchronized_weights_after_a_late_stop",
    "the_trainer_resumes_exactly_within_an_epoch",
    "the_trainer_stops_all_ranks_after_a_signal",
    "accelerate_counts_steps_of_several_optimizers",
    "accelerate_exports_synchronized_weights",
    "accelerate_waits_for_a_rank_that_has_fallen_behind",
    "accelerate_saves_the_weights_after_a_failed_round",
    "accelerates_main_process_saves_alone",
    "accelerate_resumes_exactly_when_ranks_are_late",
    "goes_on_from_the_weights_if_the_states_do_not_fit",
    "refuses_what_it_can_not_honour",
    "lightning_takes_manual_steps_and_a_second_fit",
    "lightning_saves_again_once_a_late_rank_has_come",
    "lightning_ends_with_the_same_averaged_weights",
    "lightning_searches_for_a_rate",
    "lightning_resumes_a_sharded_model",
    # Last, since collections are slow after its `gc.unfreeze`.
    "accelerate_stops_a_wrapper_that_the_collector_has_frozen",
]
ON_THREE_RANKS = ["resume_on_more_ranks"]
ISOLATED = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]


@pytest.fixture(scope="module")
def can_isolate():
    return bool(shutil.which("unshare")) and subprocess.call([*ISOLATED, "true"]) == 0


@pytest.fixture(scope="module")
def outcomes(can_isolate, tmp_path_factory):
    """For each rank, the traceback or None of every case that it reached."""
    folder = tmp_path_factory.mktemp("local_steps")
    names = [name for name in ON_TWO_RANKS if can_isolate or name not in COUNTING_BYTES]
    command = [*ISOLATED * can_isolate, sys.executable, __file__, folder, *names]
    subprocess.run(command, check=True)
    return json.loads((folder / "outcomes.json").read_text())


@pytest.mark.parametrize("case", ON_TWO_RANKS + ON_THREE_RANKS)
def test_case(case, can_isolate, outcomes):
    if case in COUNTING_BYTES and not can_isolate:
        pytest.skip("this needs `ip` from iproute2, and the right to make network namespaces")
    reached = [each[case] for each in outcomes if case in each]
    assert reached, "an earlier case has failed"
    assert not any(reached), "\n".join(filter(None, reached))


def run_cases(folder, names):
    import framework_local_steps

    return framework_local_steps.run_cases(folder, names)


if __name__ == "__main__":
    folder, names = Path(sys.argv[1]), sys.argv[2:]
    ranks.processes.set_forkserver_preload(["framework_local_steps"])
    found = ranks.run(2, run_cases, folder, names, timeout=30)
    found += ranks.run(3, run_cases, folder, ON_THREE_RANKS, timeout=30)
    (folder / "outcomes.json").write_text(json.dumps(found))
