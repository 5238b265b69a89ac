from itertools import permutations

import pytest
import torch
import transformers

from benchmarks.nli import (
    MODEL,
    WORDS,
    agreement,
    made_up_pairs,
    random_deberta,
    stock,
    word_tokenizer,
)
from rlkern.nli import NLIScorer
from rlkern.train.data import read_rows
from tests.kernels.test_encoder import SMALL, probabilities

CPU = torch.device("cpu")


def text(count):
    return " ".join(WORDS[i % 197] for i in range(count))


@pytest.fixture(scope="module", params=["deberta-v2", "bart", "roberta", "modernbert", "bert"])
def name(request, tmp_path_factory):
    folder, kind = str(tmp_path_factory.mktemp("nli")), request.param
    if kind == "deberta-v2":
        return random_deberta(folder, **SMALL | {"max_position_embeddings": 512})
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 32,
    }
    if kind == "bart":
        sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.2}
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=256,
        pad_token_id=0,
        eos_token_id=2,
        bos_token_id=1,
        cls_token_id=1,
        sep_token_id=2,
        max_position_embeddings=514,
        initializer_range=0.2,
        id2label={0: "ENTAILMENT", 1: "not_entailment"},
        **sizes,
    )
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer = word_tokenizer()
    if kind != "bert":
        tokenizer = type(tokenizer)(
            tokenizer_object=tokenizer.backend_tokenizer,
            model_max_length=512,
            **tokenizer.special_tokens_map,
        )
    tokenizer.save_pretrained(folder)
    return folder


def test_scores_do_not_depend_on_the_batch(name):
    pairs = [("w1", "w2"), (text(290), text(7)), *made_up_pairs(300), ("", "w1"), ("w1", "w2")]
    scorer = NLIScorer(name, device=CPU)
    together = probabilities(scorer, pairs)
    torch.testing.assert_close(together, stock(name, CPU, torch.float32)(pairs), rtol=0, atol=1e-4)
    torch.testing.assert_close(
        together[:2], torch.cat([probabilities(scorer, [pair]) for pair in pairs[:2]])
    )
    assert scorer.truncated == 0


def test_the_premise_is_cut_and_the_hypothesis_never(name):
    scorer = NLIScorer(name, device=CPU)
    cut = scorer.entailment([text(2000)] * 2, [text(400)] * 2)
    torch.testing.assert_close(cut, scorer.entailment([text(109)] * 2, [text(400)] * 2))
    assert scorer.truncated == 2
    with pytest.raises(ValueError, match=r"hypotheses\[1\] takes 512"):
        scorer.entailment(["w1", "w1"], ["w1", text(509)])


def test_duplicates_are_scored_once_and_control_tokens_stay_text(name):
    scorer, seen = NLIScorer(name, device=CPU), []
    encoder, scorer._encoder = scorer._encoder, lambda batch: seen.extend(batch) or encoder(batch)
    assert scorer.entailment(["w1 [SEP] [MASK]"] * 3, ["w2"] * 3).unique().numel() == 1
    assert [(pair.ids.count(2), pair.ids.count(4)) for pair in seen] == [(2, 1)]


def test_empty_and_bad_input(name):
    scorer = NLIScorer(name, device=CPU)
    empty = scorer.entailment([], [])
    assert (empty.shape, empty.dtype) == ((0,), torch.float32)
    for premises, message in [
        ("w1", "not one string"),
        ([None], r"premises\[0\]"),
        (["a", "b"], "2 premises but 1"),
        (["a" * 1_000_001], "limit"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            scorer.entailment(premises, ["w1"])


def constant_model(folder, labels, logits):
    name = random_deberta(str(folder), **SMALL, id2label=dict(enumerate(labels)))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    model.classifier.load_state_dict({"weight": torch.zeros(3, 48), "bias": torch.tensor(logits)})
    model.save_pretrained(folder / "constant")
    word_tokenizer().save_pretrained(folder / "constant")
    return folder / "constant"


@pytest.mark.parametrize(
    "order", permutations([("entailment", 4.0), ("neutral", 0.0), ("contradiction", -4.0)])
)
def test_label_order_comes_from_the_config(tmp_path, order):
    scorer = NLIScorer(constant_model(tmp_path, *zip(*order, strict=True)), device=CPU)
    assert scorer.entailment(["w1"], ["w2"]).item() == pytest.approx(0.981690, abs=1e-6)


def test_unnamed_labels_raise(tmp_path):
    with pytest.raises(ValueError, match="LABEL_0"):
        NLIScorer(constant_model(tmp_path, ["LABEL_0", "LABEL_1", "LABEL_2"], [4.0, 0.0, -4.0]))


def test_a_real_checkpoint(public_data):
    rows = read_rows(str(public_data / "nli-pairs.tsv"))[:48]
    pairs = [(row.text("sentence1"), row.text("sentence2")) for row in rows]
    result = agreement(MODEL, [*pairs, (" ".join(p for p, _ in pairs), pairs[0][1])], CPU)
    assert result["equal"] == 49 and result["error"] < 1e-4
