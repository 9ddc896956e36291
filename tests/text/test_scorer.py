"""The token scorer, on tiny networks."""

import numpy as np
import pytest
from worlds import backend, only, sentences

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

import calibrant as cb
from calibrant.hf import LanguageModel


@pytest.mark.parametrize("stride", [1, 2, 3, 4])
@pytest.mark.parametrize("start", ["auto", None])
def test_windows_score_each_token_once_and_begin_with_the_start_token(tiny_models, stride, start):
    model = LanguageModel(tiny_models[0], window=4, stride=stride, start_token=start)
    tokens, wanted = [256] * bool(start) + backend(model).tokenizer("abcdefghij")["input_ids"], []
    for at in range(1, len(tokens)):
        end = min(4 if at <= 4 else 4 + -(-(at - 4) // stride) * stride, len(tokens) - 1)
        context = [256, *tokens[end - 3 : at]] if start else tokens[end - 4 : at]
        wanted.append(backend(model).network(torch.tensor([context])).logits[0, -1].log_softmax(0)[tokens[at]].item())
    assert cb.score(model, ["abcdefghij"]).logprob == pytest.approx(wanted, abs=1e-5)


def test_first_tokens_are_a_distribution_audited_by_its_samples(tiny_models):
    model = LanguageModel(tiny_models[1]).first_tokens(2)
    assert np.exp(model.log_prob([(256,), *((a, b) for a in range(256) for b in range(257))])).sum() == pytest.approx(
        1, abs=1e-5
    )
    own = only(cb.evaluate(cb.score(model, model.sample(3000, rng=1), samples=4096)))
    assert own.calibration.verdict != "miscalibrated"
    assert own.calibration.expected_surprisal.mean == pytest.approx(own.losses["log"].raw.mean, abs=0.15)
    text = cb.evaluate(cb.score(model, sentences(np.random.default_rng(0), 300)))
    assert only(text).calibration.verdict == "miscalibrated" and "its own samples" in " ".join(
        text.to_text(details=True).split()
    )
