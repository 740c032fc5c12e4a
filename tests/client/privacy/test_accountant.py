"""Rényi accounting and the site's privacy ledger."""

import dp_accounting
import pytest

from glaucofed_client.privacy.accountant import Charge, PrivacyLedger, compute_epsilon, compute_noise_multiplier
from glaucofed_client.privacy.policy import Policy
from glaucofed_common.wire.replies import RejectedError


@pytest.mark.parametrize(("epsilon", "sample_rate"), [(1, 1.0), (3, 0.3), (8, 1.0), (8, 0.02)])
def test_epsilon_matches_dp_accounting(epsilon, sample_rate):
    noise = compute_noise_multiplier(epsilon, 1e-5, sample_rate, 220)
    actual = compute_epsilon([Charge(study="", noise=noise, sample_rate=sample_rate, steps=110)] * 2, 1e-5)
    event = dp_accounting.PoissonSampledDpEvent(sample_rate, dp_accounting.GaussianDpEvent(noise))
    pld_accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    assert 0.8 * epsilon < pld_accountant.compose(event, 220).get_epsilon(1e-5) <= actual <= epsilon
    assert actual == pytest.approx(dp_accounting.rdp.RdpAccountant().compose(event, 220).get_epsilon(1e-5), rel=0.02)


def test_ledger_charges_once_and_limits_total_of_all_studies(tmp_path):
    def open_ledger():
        return PrivacyLedger(tmp_path / "spent.json", Policy(epsilon_limit=1.5))

    charge = Charge(study="first", noise=compute_noise_multiplier(1, 1e-5, 1, 10), sample_rate=1, steps=10)
    for charge_id in ("a", "a", "b", "b"):
        open_ledger().record_charge(charge_id, charge)
    with pytest.raises(RejectedError, match=r"past 1\.5"):
        open_ledger().record_charge("c", charge.model_copy(update={"study": "second"}))
    assert list(open_ledger().load_charges()) == ["a", "b"]
