"""The Frechet distance losses, against the Frechet distance of the metrics and its gradient."""

import pytest
import torch
from support import compute_relative_error

from mltgan.gan import frechet_loss
from mltgan.gan.frechet_loss import FrechetLosses, MovingMoments
from mltgan.metrics.distribution import FeatureStatistics, compute_frechet_distance

DIM = 5


def sample_features(row_count):
    return torch.randn(row_count, DIM) @ (torch.eye(DIM) + 0.3 * torch.randn(DIM, DIM)) + torch.randn(DIM)


@pytest.mark.parametrize("seed", range(3))
def test_moments_within_the_window_are_those_of_all_rows(seed):
    torch.manual_seed(seed)
    rows = sample_features(50)
    moments = MovingMoments(DIM, window=50)
    for batch in rows.split(seed + 3):
        moments.add_features(batch)
    torch.testing.assert_close(moments.mean, rows.mean(0))
    torch.testing.assert_close(moments.covariance, rows.T.cov(correction=0))


def test_moments_forget_rows_beyond_the_window_and_stay_finite():
    moments = MovingMoments(DIM, window=8)
    moments.add_features(torch.full((4, DIM), torch.nan))
    for _ in range(30):
        moments.add_features(torch.full((4, DIM), 3.0))
    torch.testing.assert_close(moments.mean, torch.full((DIM,), 3.0))
    torch.testing.assert_close(moments.covariance, torch.zeros(DIM, DIM))


def build_losses(real_features, fake_features):
    losses = FrechetLosses([real_features.shape[1]], fake_window=1000)
    losses.add_real_features([real_features])
    losses[0].fake.add_features(fake_features)
    losses.update_bases_if_due(step=1)
    return losses


def get_gradient_error(real_rows, fake_rows):
    """Return the relative error of the loss's gradient, against that of the exact distance's logarithm."""
    (gradient,) = torch.autograd.grad(build_losses(real_rows, fake_rows)([fake_rows.requires_grad_()]), fake_rows)
    real_covariance, fake_covariance = real_rows.T.cov(correction=0), fake_rows.T.cov(correction=0)
    cross_term = torch.linalg.eigvals(real_covariance @ fake_covariance).real.sqrt().sum()
    distance = (real_rows.mean(0) - fake_rows.mean(0)).square().sum()
    distance = distance + real_covariance.trace() + fake_covariance.trace() - 2 * cross_term
    return compute_relative_error(gradient, torch.autograd.grad(distance.log(), fake_rows)[0])


@pytest.mark.parametrize("seed", range(3))
def test_distance_and_gradient_are_exact_if_the_covariances_commute(seed, monkeypatch):
    monkeypatch.setattr(frechet_loss, "RIDGE", 0)
    torch.manual_seed(seed)
    real_rows = sample_features(500)
    eigenvectors = torch.linalg.eigh(real_rows.T.cov()).eigenvectors
    fake_rows = (real_rows @ eigenvectors * torch.randn(DIM).exp()) @ eigenvectors.T + torch.randn(DIM)
    _, distance = build_losses(real_rows, fake_rows)[0].compute_transport()
    statistics = [FeatureStatistics.from_features(rows) for rows in (real_rows, fake_rows)]
    assert distance.item() == pytest.approx(compute_frechet_distance(*statistics), rel=0.01)
    assert get_gradient_error(real_rows, fake_rows) < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_gradient_is_exact_to_first_order_for_any_covariances(seed, monkeypatch):
    monkeypatch.setattr(frechet_loss, "RIDGE", 0)
    torch.manual_seed(seed)
    real_rows = sample_features(500)
    real_rows -= real_rows.mean(0)
    perturbation = real_rows @ torch.randn(DIM, DIM)
    large_error, small_error = (get_gradient_error(real_rows, real_rows + step * perturbation) for step in (0.1, 0.01))
    assert small_error < min(0.05, large_error / 4)


@pytest.mark.parametrize("scale", [0, 1e-3, 1e3])
def test_fewer_rows_than_dimensions_give_a_finite_gradient(scale):
    torch.manual_seed(0)
    real_rows, fake_rows = scale * torch.randn(2, 2, 64)
    losses = build_losses(real_rows, fake_rows.requires_grad_())
    assert torch.autograd.grad(losses([fake_rows]), fake_rows)[0].isfinite().all()


def test_each_patch_of_a_feature_map_is_one_sample():
    torch.manual_seed(0)
    all_maps = [sample_features(300 * 6).view(300, 2, 3, DIM).permute(0, 3, 1, 2) for _ in range(2)]
    all_rows = [maps.permute(0, 2, 3, 1).reshape(-1, DIM) for maps in all_maps]
    map_loss, row_loss = (build_losses(*features)([features[1]]) for features in (all_maps, all_rows))
    assert map_loss > 0
    torch.testing.assert_close(map_loss, row_loss)


def test_embeddings_from_the_real_distribution_are_not_pulled_toward_the_mean():
    torch.manual_seed(0)
    dim = 256
    losses = FrechetLosses([dim], fake_window=64)
    losses.add_real_features([torch.randn(20_000, dim)])
    losses.update_bases_if_due(step=1)
    cosines = []
    for _ in range(40):
        embeddings = torch.randn(16, dim, requires_grad=True)
        (gradient,) = torch.autograd.grad(losses([embeddings]), embeddings)
        cosines.append(torch.cosine_similarity(gradient, embeddings.detach()).mean())
    assert cosines[0] == 0
    assert torch.stack(cosines[20:]).mean().abs() < 0.1
