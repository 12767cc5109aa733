import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

from longtail.trainer.evaluation.ood import (
    IMAGES_PER_CLASS,
    Familiarity,
    fit_familiarity,
    pixel_statistics,
    sampled_rows,
)
from longtail.trainer.inference.migrations import without_single_images
from tests.samples import picture
from tests.stub_network import table

GREY = torch.full([400, 3, 4, 4], 128)
ALIKE = pixel_statistics(GREY)


def test_the_threshold_is_that_of_a_plain_leave_one_out_loop():
    random, labels = np.random.default_rng(0), np.repeat(np.arange(5), [120, 90, 3, 2, 1])
    features = normalize(random.normal(size=(5, 16))[labels] + random.normal(size=(len(labels), 16)))
    nearest = []
    for row in range(len(labels)):
        others = np.arange(len(labels)) != row
        means = [features[others & (labels == label)].mean(0) for label in range(4)]
        nearest.append(cosine_similarity(features[[row]], means).max())
    lengths = random.uniform(1, 9, (len(labels), 1))
    fitted = fit_familiarity(table(features * lengths), labels, ALIKE)
    assert float(fitted.unfamiliar_below) == pytest.approx(sorted(nearest)[2], abs=1e-5)
    assert len(fitted.class_means) == 4


def test_new_images_of_classes_of_two_are_familiar_and_others_are_not():
    random, labels = np.random.default_rng(1), np.repeat(np.arange(200), 2)
    centres = random.normal(size=(200, 256))[labels]
    train, new, foreign = (
        torch.from_numpy(share * centres + random.normal(size=centres.shape)).float() for share in (1, 1, 0)
    )
    unfamiliar = fit_familiarity(table(train), labels, ALIKE)
    assert unfamiliar(new, GREY).float().mean() < 0.02
    assert unfamiliar(foreign, GREY).all()
    assert fit_familiarity(table(train[:3]), np.arange(3), ALIKE) is None


def blind_to_features(statistics):
    return fit_familiarity(table(torch.ones(2, 1)), np.zeros(2, np.int64), statistics)


def test_the_pixels_threshold_is_that_of_a_plain_leave_one_out_loop():
    values = np.random.default_rng(3).normal(size=(40, 15))

    def distance(point, others):
        scatter = np.cov(others.T) * (len(others) - 1) + 40 * 1e-3 * np.eye(15)
        return mahalanobis(point, others.mean(0), np.linalg.inv(scatter)) ** 2

    limit = np.quantile([distance(values[row], np.delete(values, row, 0)) for row in range(40)], 0.995)
    fitted = blind_to_features(torch.from_numpy(values))
    own = ((torch.ones(15) - fitted.pixel_centre) @ fitted.pixel_whitening).square().sum()
    assert float(own) == pytest.approx(distance(np.ones(15), values) / limit, rel=1e-4)


@pytest.mark.parametrize("side", [3, 16, 33])
def test_noise_and_blank_frames_are_unfamiliar_whatever_the_features(side):
    pictures = np.stack([picture(number % 6, number, (side, side)) for number in range(400)])
    photos, random = torch.from_numpy(pictures).permute(0, 3, 1, 2), torch.Generator().manual_seed(0)
    unfamiliar, features = blind_to_features(pixel_statistics(photos[:200])), torch.ones(200, 1)
    assert unfamiliar(features, photos[200:]).float().mean() < 0.03
    noise = torch.randint(256, photos[:200].shape, generator=random)
    assert unfamiliar(features, noise).all()
    assert unfamiliar(features, noise[..., :1, :1].expand_as(noise)).all()


def test_an_earlier_models_means_of_single_images_can_be_dropped():
    earlier = Familiarity({"class_means": torch.eye(3), "unfamiliar_below": torch.tensor(0.5)})
    kept = without_single_images(earlier, [5, 0, 1, 2])
    assert torch.equal(without_single_images(kept, [5, 0, 1, 2]).class_means, torch.eye(3)[[0, 2]])


def test_the_sample_does_not_depend_on_the_order_of_the_images():
    random = np.random.default_rng(2)
    labels, contents, order = np.repeat([0, 1], [100, 3]), random.integers(1, 2**63, 103), random.permutation(103)
    rows = sampled_rows(labels, contents)
    assert np.bincount(labels[rows]).tolist() == [IMAGES_PER_CLASS, 3]
    assert set(order[sampled_rows(labels[order], contents[order])]) == set(rows)
