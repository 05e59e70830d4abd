import math

import pytest
import torch

from compiler.data.metrics import IGNORED, Accuracy, Agreement, Correlation, Cosine, Perplexity, RowBatch


def judge(metric, original, quantized, labels=None, rows=None, masks=()):
    batch = RowBatch((original,), masks, labels, rows or len(original))
    return metric.compare(*([metric.summarize({"logits": side}, batch)] for side in (original, quantized)))


def one_hot(classes, confidence=9.0):
    return confidence * torch.nn.functional.one_hot(torch.tensor(classes), 2).float()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_perplexity_is_that_of_the_scored_tokens():
    logits, labels = torch.randn(6, 5, 7), torch.randint(7, (6, 5))
    labels[:, 3:] = IGNORED
    quality = judge(Perplexity(), logits, torch.zeros_like(logits), labels, rows=4)
    expected = math.exp(torch.nn.functional.cross_entropy(logits[:4].flatten(0, 1), labels[:4].flatten()))
    assert (quality.float_value, quality.value, quality.samples) == pytest.approx((expected, 7, 4))
    assert quality.loss == pytest.approx(7 / expected - 1)


def test_the_interval_covers_the_true_loss_about_as_often_as_it_says():
    def draw(count):
        logits = torch.randn(count, 4, 5)
        labels = torch.distributions.Categorical(logits=logits).sample()
        return logits, logits + 0.5 * torch.randn_like(logits), labels

    logits, noisy, labels = draw(50_000)
    before, after = (torch.nn.functional.cross_entropy(x.flatten(0, 1), labels.flatten()) for x in (logits, noisy))
    truth = math.expm1(after - before)
    intervals = [judge(Perplexity(), *draw(6)).interval for _ in range(40)]
    assert sum(low <= truth <= high for low, high in intervals) >= 35


def test_accuracy_loss_is_relative_and_ignores_filler_rows():
    labels = torch.tensor([0] * 8 + [1] * 4)
    quality = judge(Accuracy(), one_hot([0] * 12), one_hot([0] * 6 + [1] * 2 + [0] * 2 + [1] * 2), labels, rows=10)
    assert (quality.float_value, quality.value, quality.loss, quality.samples) == pytest.approx((0.8, 0.6, 0.25, 10))


def test_labels_that_the_float_model_never_hits_are_not_trusted():
    quality = judge(Accuracy(), one_hot([0] * 50), one_hot([1] * 50), torch.full((50,), 7))
    assert quality.metric == "weighted agreement" and quality.interval[0] > 0.9


def test_flips_between_near_ties_cost_little_and_confident_ones_cost_fully():
    flipped = one_hot([1] * 30 + [0] * 70)
    assert judge(Agreement(), one_hot([0] * 100, confidence=0.01), flipped).loss < 0.005
    confident = judge(Agreement(), one_hot([0] * 100), flipped)
    assert confident.loss == pytest.approx(0.3, abs=0.001) and confident.interval[0] > 0.15


@pytest.mark.parametrize("metric", [Accuracy(), Agreement()])
def test_a_few_equal_decisions_give_a_wide_interval(metric):
    same = one_hot([0, 1, 0, 1, 0])
    quality = judge(metric, same, same, torch.tensor([0, 1, 0, 1, 0]))
    assert quality.loss == 0 and quality.interval[1] > 0.4


@pytest.mark.parametrize("metric", [Perplexity(), Agreement(), Cosine()])
def test_one_sample_cannot_condemn_a_model(metric):
    logits = torch.randn(1, 3, 4)
    low, high = judge(metric, logits, logits + torch.randn_like(logits), torch.tensor([[0, 1, 2]])).interval
    assert low <= 0 and high > 0.5


@pytest.mark.parametrize("metric", [Perplexity(), Agreement(), Cosine(), Correlation()])
def test_nan_is_a_finite_loss_beyond_any_budget(metric):
    logits = torch.randn(20, 1) if isinstance(metric, Correlation) else torch.randn(20, 3, 4)
    labels = torch.randint(4, (20, 3)) if isinstance(metric, Perplexity) else None
    quality = judge(metric, logits, logits * torch.nan, labels)
    assert all(map(math.isfinite, (quality.value, quality.loss, *quality.interval))) and quality.interval[0] > 0.5


@pytest.mark.parametrize("metric", [Agreement(), Cosine()])
def test_padded_positions_do_not_count(metric):
    logits, mask = torch.randn(3, 5, 4), torch.arange(5) < torch.tensor([[2], [5], [3]])
    spoiled = torch.where(mask[..., None], logits, -logits)
    assert judge(metric, logits, spoiled, masks=(mask,)).loss == 0
    assert judge(metric, logits, spoiled).loss > 0.1
    assert metric.divergence({"logits": logits}, {"logits": spoiled}, RowBatch((logits,), (mask,), None, 3)) == 0


def test_cosine_and_correlation_match_their_definitions():
    a = torch.randn(40, 8)
    b = a + torch.randn_like(a)
    assert judge(Cosine(), a, b).value == pytest.approx(float(torch.cosine_similarity(a, b).mean()))
    expected = float(torch.corrcoef(torch.stack([a[:, 0], b[:, 0]]))[0, 1])
    assert judge(Correlation(), a[:, :1], b[:, :1]).loss == pytest.approx(1 - expected, abs=1e-6)
