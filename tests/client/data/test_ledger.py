import json

from glaucofed_client.data.assignment import PatientGroup
from glaucofed_client.data.ledger import Ledger, SplitSettings
from glaucofed_client.labels.normalization import normalize_id


def test_id_stored_under_earlier_normalization_keeps_split(tmp_path):
    ledger, settings = Ledger(tmp_path / "state", tmp_path / "site"), SplitSettings(ratio=(4, 1, 1), seed=0)
    ledger.assign_groups([PatientGroup(frozenset({"photograph:old"}), is_positive=False)], settings, [])
    (path,) = (tmp_path / "state").rglob(settings.file_name)
    stored_id = "p-\N{FULLWIDTH DIGIT ONE}"
    path.write_text(json.dumps({"format_version": 1, "sides": {f"patient:{stored_id}": 2}}))
    keys = (f"patient:{normalize_id(stored_id)}", "photograph:new")
    assert ledger.assign_groups([PatientGroup(frozenset(keys), is_positive=False)], settings, [keys])[0] == [2]
