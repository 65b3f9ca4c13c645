import torch
from hypothesis import given
from hypothesis import strategies as st

from easel.samplers.ipm.composition import clear_subject_margin, dilate_subject_mask


@given(st.integers(2, 30))
def test_subject_and_its_expansion_are_cleared_at_any_subject_size(margin):
    subject_alpha = torch.nn.functional.pad(torch.ones(1, 1, 64 - 2 * margin, 64 - 2 * margin), [margin] * 4)
    draft = 0.3 + (dilate_subject_mask(subject_alpha, 0) if margin > 3 else subject_alpha)
    assert torch.allclose(clear_subject_margin(draft, subject_alpha), torch.tensor(0.3), atol=1e-4)
