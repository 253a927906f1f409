"""The SDK reads the records of releases later than its own."""

from tilemul._contract.records import JobRecord


def test_members_that_a_later_release_adds_are_ignored():
    later = {"later": 1}
    created, array = {"created": "2026-01-01T00:00:00Z"}, {"shape": [1, 2], "dtype": "int8"}
    matrix = {"id": "b3:0", "name": "w", "names": ["w"], "sparse": False, "nbytes": 2} | array | created
    problem = {"type": "urn:tilemul:deadline", "title": "Deadline", "status": 504, "detail": "late"}
    job = {"id": "1", "a_id": None, "b_id": None} | created
    known = {"outputs": {"result": array}, "stored": matrix, "error": problem}
    extended = {"outputs": {"result": array | later}, "stored": matrix | later, "error": problem | later}
    assert JobRecord.model_validate(job | extended | later) == JobRecord.model_validate(job | known)
