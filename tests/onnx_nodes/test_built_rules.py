"""Each rule for built graphs is needed: without it, its case is wrong, fails or crashes."""

import json

import pytest
from built_cases import CASES
from child import run_child


def without_each_rule():
    import json
    import os
    import warnings

    from built_cases import CASES, built

    import qnn_exec as qe
    from qnn_exec._compiler import jobs, lowering, worker

    def compile_here(folder, copy_inputs):
        copy_inputs()
        (folder / jobs.OUTPUT).touch()
        (folder / jobs.OUTCOME).write_bytes(worker.work(folder))
        return 0

    warnings.simplefilter("ignore")
    jobs._run_worker, statuses = compile_here, {}
    for name in CASES:
        case = built(name)
        if not (child := os.fork()):
            lowering.RULES = [rule for rule in lowering.RULES if rule.name != name]
            try:
                os._exit(10 if any(case.wrong(qe.compile(case.builder)).values()) else 0)
            except qe.QnnError as error:
                os._exit(11 if error.call == "graphExecute" else 1)
        statuses[name] = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    print("\n" + json.dumps(statuses))


@pytest.fixture(scope="module")
def statuses(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # What is compiled without a rule must not be found by a test that has it.
        patch.setenv("QNN_EXEC_CACHE", str(tmp_path_factory.mktemp("cache")))
        return json.loads(run_child(without_each_rule).stdout.splitlines()[-1])


@pytest.mark.needs("fork")
@pytest.mark.parametrize("rule", CASES)
def test_the_fault_is_real(statuses, rule):
    is_wrong, fails_to_run, crashes = statuses[rule] == 10, statuses[rule] == 11, statuses[rule] < 0
    assert is_wrong or fails_to_run or crashes
