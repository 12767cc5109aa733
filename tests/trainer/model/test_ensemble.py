"""An ensemble of wide networks, whose members each learn on their own."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from longtail.common.errors import UserError
from longtail.trainer.model.backbones import build_backbone
from longtail.trainer.model.files import load_model
from longtail.trainer.model.heads import Cosine, Linear, LinearClassifier, Output
from longtail.trainer.objective.consistency import ViewConsistency
from longtail.trainer.objective.losses import Batch
from longtail.trainer.objective.softmax_losses import CrossEntropy
from tests.helpers import train
from tests.trainer.config.test_config import load

COUNTS = torch.tensor([500.0, 60, 5])
LABELS = torch.tensor([0, 2, 1, 1])


def batch_of(*views):
    return Batch(COUNTS, views[0], views=views)


def test_the_features_are_those_of_each_member_side_by_side():
    backbone, images = build_backbone("wide8", "batch", 32, members=3).eval(), torch.randn(2, 3, 32, 32)
    own = [member.forward_head(member.forward_features(images)) for member in backbone.net.members]
    torch.testing.assert_close(backbone.pool(backbone(images)), torch.cat(own, dim=1))
    assert not torch.allclose(own[0], own[1], atol=1e-3)


@given(st.integers(2, 5), st.sampled_from([Linear(name="linear"), Cosine(name="cosine")]))
def test_the_members_mean_logits_in_training_are_the_logits_in_evaluation(members, head):
    backbone = build_backbone("wide8", "batch", 8, members=members)
    classifier, features = head.build(backbone, 3, None), torch.randn(4, backbone.width)
    learning = classifier.train()(features, features[:, :, None, None])
    assert len(learning.members) == members
    torch.testing.assert_close(learning.members.mean(0), classifier.eval()(features, features[:, :, None, None]).logits)


@pytest.mark.parametrize("loss", [CrossEntropy(name="ce"), ViewConsistency(name="view-consistency")])
def test_the_loss_is_the_mean_of_the_losses_that_the_members_would_have_alone(loss):
    classifier, features = LinearClassifier(10, 3, members=2), torch.randn(8, 10)
    both = classifier(features, features[:, :, None, None])
    alone = []
    for share in (slice(5), slice(5, 10)):
        logits = F.linear(2 * features[:, share], classifier.weight[:, share], classifier.bias)
        own = Output(logits, features, logits[None])
        alone.append(loss.numerators(LABELS, batch_of(own.rows(slice(4)), own.rows(slice(4, 8)))))
    together = loss.numerators(LABELS, batch_of(both.rows(slice(4)), both.rows(slice(4, 8))))
    torch.testing.assert_close(together, torch.stack(alone).mean(0))


@pytest.mark.usefixtures("no_reports")
def test_a_run_trains_each_member_to_classify_alone(tiny_set, tmp_path, monkeypatch):
    seen, per_sample = [], CrossEntropy.per_sample

    def watched(loss, logits, labels, batch):
        seen.append(not torch.allclose(logits, batch.output.logits))
        return per_sample(loss, logits, labels, batch)

    monkeypatch.setattr(CrossEntropy, "per_sample", watched)
    train("ce", tiny_set, tmp_path, "model=wide8", "model_options.members=2", "epochs=1", "batch_size=24")
    assert set(seen) == {True}
    assert load_model(tmp_path)[0].backbone.members == 2


@pytest.mark.parametrize("members", [0, 65])
def test_an_impossible_number_of_members_is_refused(members):
    with pytest.raises(UserError, match="members must be from 1 to 64"):
        load("sprint", f"model_options.members={members}")
