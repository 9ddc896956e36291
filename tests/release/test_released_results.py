import re

import pytest
from cases import CASES
from pins import differences, outcome, recorded

RELEASED = recorded("results")
CORRECTED = {"cli_sample_formats": r".*multiple_choice.jsonl --renormalise --json/.*: None was"}


@pytest.mark.parametrize("name", sorted(RELEASED.keys() | CASES.keys()))
def test_the_result_is_as_released(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case, tolerance = CASES[name]
    changed = list(differences(outcome(case), RELEASED[name], tolerance))
    assert [change for change in changed if not re.match(CORRECTED.get(name, "(?!)"), change)] == []
