import math

import pytest
import torch

from compiler.data.metrics import IGNORED, Accuracy, Agreement, Correlation, Cosine, EveryOutput, Perplexity, RowBatch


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


@pytest.mark.parametrize("metric", [Perplexity(), Agreement(), Cosine(), EveryOutput()])
def test_one_sample_gives_a_wide_interval(metric):
    logits = torch.randn(1, 3, 4)
    low, high = judge(metric, logits, logits + torch.randn_like(logits), torch.tensor([[0, 1, 2]])).interval
    assert low <= 0 and high > 0.5


@pytest.mark.parametrize("metric", [Perplexity(), Agreement(), Cosine(), Correlation(), EveryOutput()])
def test_nan_is_a_finite_loss_beyond_any_budget(metric):
    logits = torch.randn(20, 1) if isinstance(metric, Correlation) else torch.randn(20, 3, 4)
    labels = torch.randint(4, (20, 3)) if isinstance(metric, Perplexity) else None
    quality = judge(metric, logits, logits * torch.nan, labels)
    assert all(map(math.isfinite, (quality.value, quality.loss, *quality.interval))) and quality.interval[0] > 0.5


@pytest.mark.parametrize("metric", [Agreement(), Cosine(), EveryOutput()])
def test_padded_positions_do_not_count(metric):
    logits, mask = torch.randn(3, 5, 4), torch.arange(5) < torch.tensor([[2], [5], [3]])
    spoiled = torch.where(mask[..., None], logits, -logits)
    assert judge(metric, logits, spoiled, masks=(mask,)).loss == 0
    assert judge(metric, logits, spoiled).loss > 0.1
    assert metric.divergence({"logits": logits}, {"logits": spoiled}, RowBatch((logits,), (mask,), None, 3)) == 0


def test_cosine_and_correlation_match_their_definitions():
    a = torch.randn(40, 8)
    b = a + torch.randn_like(a)
    turned = b * a.norm(dim=1, keepdim=True) / b.norm(dim=1, keepdim=True)
    assert judge(Cosine(), a, turned).value == pytest.approx(float(torch.cosine_similarity(a, b).mean()))
    expected = float(torch.corrcoef(torch.stack([a[:, 0], b[:, 0]]))[0, 1])
    assert judge(Correlation(), a[:, :1], b[:, :1]).loss == pytest.approx(1 - expected, abs=1e-6)


def of_outputs(metric, original, quantized, labels=None):
    first = next(iter(original.values()))
    batch = RowBatch((first,), (), labels, len(first))
    return metric.compare(*([metric.summarize(side, batch)] for side in (original, quantized)))


def test_explained_variance_is_r_squared_however_large_the_offset():
    kelvin = 290 + torch.randn(500, 1)
    noisy = kelvin + 0.9 * torch.randn_like(kelvin)
    quality = judge(EveryOutput(), kelvin, noisy)
    assert quality.value == pytest.approx(float(1 - (noisy - kelvin).square().mean() / kelvin.var()), abs=1e-4)
    assert quality.loss == pytest.approx((1 - quality.value) / 2) and quality.output == "logits"


@pytest.mark.parametrize("metric", [Cosine(), EveryOutput(), EveryOutput(Correlation())])
def test_a_doubled_output_is_damaged(metric):
    values = torch.randn(50, 1 if getattr(metric, "task", None) else 20)
    assert judge(metric, values, 2 * values).loss > 0.19


@pytest.mark.parametrize("axis", [1, 2])
@pytest.mark.parametrize("classes", [1, 80])
def test_scores_are_not_hidden_by_the_boxes_beside_them(axis, classes):
    boxes, scores = 640 * torch.rand(4, 900, 4), torch.rand(4, 900, classes) / 10
    original, ruined, sound = (
        torch.cat(parts, -1).movedim(-1, axis)
        for parts in ([boxes, scores], [boxes, scores.flip(0)], [boxes + 0.5, scores * 1.01])
    )
    assert judge(EveryOutput(), original, ruined).loss > 0.5
    assert judge(EveryOutput(), original, sound).loss < 0.001


def test_what_no_input_changes_does_not_count_as_signal():
    cells = torch.arange(400.0) * 1.6
    centres = cells + 8 * torch.randn(16, 400)
    assert judge(EveryOutput(), centres, centres + 30).loss > 0.1


def test_boxes_that_move_by_their_own_width_are_damaged():
    boxes = torch.cat([torch.rand(8, 100, 2), 0.01 + torch.rand(8, 100, 2) / 50], -1)
    corners = torch.cat([boxes[..., :2], boxes[..., :2] + boxes[..., 2:]], -1)
    for original, shift in ((boxes, torch.tensor([1, 0, 0, 0])), (corners, torch.tensor([1, 0, 1, 0]))):
        moved, nudged = (
            of_outputs(
                EveryOutput(), {"pred_boxes": original}, {"pred_boxes": original + share * shift * boxes[..., 2:3]}
            )
            for share in (1, 0.02)
        )
        assert (moved.metric, moved.value, moved.loss) == (
            "box overlap",
            pytest.approx(0, abs=1e-4),
            pytest.approx(0.5, abs=1e-4),
        )
        assert nudged.loss < 0.001


def test_dead_channels_rare_classes_constants_and_masks_raise_no_alarm():
    features = torch.randn(30, 64).relu() * (torch.arange(64) > 20) * torch.where(torch.arange(64) > 60, 1e-6, 1)
    chances = (torch.randn(30, 3) - torch.tensor([0, 0, 15])).softmax(-1)
    masked = torch.randn(30, 20).masked_fill(torch.rand(30, 20) < 0.3, -math.inf)
    for values in (features, chances, torch.full((30, 3), 5.0), masked):
        assert judge(EveryOutput(), values, values + 1e-3 * torch.randn_like(values)).loss < 0.001


def test_labels_do_not_hide_a_second_output():
    labels = torch.tensor([0, 1] * 10)
    original = {"logits": one_hot(labels.tolist()), "depth": torch.randn(20, 30), "ids": torch.arange(20)}
    quality = of_outputs(EveryOutput(Accuracy()), original, original | {"depth": original["depth"].flip(0)}, labels)
    assert quality.output == "depth" and quality.loss > 0.5
    assert [(part.metric, part.loss == 0) for part in quality.outputs] == [
        ("accuracy", True),
        ("explained variance", False),
        ("equal values", True),
    ]
