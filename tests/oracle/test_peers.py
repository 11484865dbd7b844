import numpy as np
import pytest
import torch

from moeverify.oracle.peers import PeerMetrics


def metrics(reference, actual):
    return PeerMetrics.of(lambda: zip(reference.double().chunk(3), actual.double().chunk(3), strict=True))


@pytest.mark.known_answers
def test_the_figures_are_aiters(aiter_data):
    with np.load(aiter_data / "known-answers" / "metrics.npz", allow_pickle=False) as arrays:
        cases = [key.removesuffix(".got") for key in arrays.files if key.endswith(".got")]
        assert cases
        for case in cases:
            found = metrics(torch.from_numpy(arrays["ref"]), torch.from_numpy(arrays[f"{case}.got"]))
            expected = [arrays[f"{case}.{name}"] for name in ("mismatch_fraction", "logits_diff", "max_rel", "rms_rel")]
            ours = [found.mismatch_fraction, found.logits_diff, found.max_relative, found.rms_relative]
            np.testing.assert_allclose(ours, expected, rtol=1e-5, err_msg=case)


@pytest.mark.parametrize(
    ("gain", "aiter", "triton_kernels"),
    [(1, True, True), (1.14, True, False), (1.2, False, False), (torch.inf, True, False), (torch.nan, False, False)],
)
def test_their_blind_spots_are_reproduced(gain, aiter, triton_kernels):
    reference = torch.linspace(1, 2, 90)
    verdicts = metrics(reference, reference * gain).accepted_by(by_cosine=False)
    assert verdicts == {"aiter": aiter, "triton_kernels": triton_kernels}
