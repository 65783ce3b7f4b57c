"""The plain data behind what a diagnosis or a repair says, for tests that are not about its wording."""

from unittest import mock

from ampexplore.diagnose.repair_search import RepairSearch


def diagnosis_of(run):
    """Diagnose a capture, and give the evidence that its findings are made from."""
    run.diagnose()
    return run._captured.recording.diagnosis


def cure_of(run):
    """The one setting that a diagnosis has found to mend the code."""
    (cure,) = diagnosis_of(run).cures.values()
    return cure


def patch_of(run):
    """The one patch that a diagnosis has found to mend the code."""
    (patch,) = diagnosis_of(run).patches.values()
    return patch


def repaired(run, **goal):
    """Repair a capture, and give the `Repair` with the `Result` of its search."""
    results, search = [], RepairSearch.run

    def keeping_result(*args):
        result, builder = search(*args)
        results.append(result)
        return result, builder

    with mock.patch.object(RepairSearch, "run", keeping_result):
        return run.repair(**goal), results[-1]
