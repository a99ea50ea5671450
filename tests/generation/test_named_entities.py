"""Tests of the search for named entities."""

import pytest
import torch
import transformers
from generation_helpers import save_tiny_llama

from propme.errors import PropMeError
from propme.generation.local.named_entities import EntityRecognizer, join_word_pieces
from propme.sensitive import Secret


def get_texts(text, entities):
    return [(text[start:end], kind) for start, end, kind in entities]


@pytest.fixture
def planted_model(tmp_path):
    """A BERT without layers and with 24 positions, which labels "Edith" and the word piece "##ley" as PER."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "and", "Red", "Edith", "##ley"]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False).save_pretrained(tmp_path)
    sizes = {"hidden_size": 2, "num_hidden_layers": 0, "num_attention_heads": 1, "max_position_embeddings": 24}
    labels = {"id2label": {0: "O", 1: "B-PER"}, "label2id": {"O": 0, "B-PER": 1}}
    model = transformers.BertForTokenClassification(transformers.BertConfig(vocab_size=len(words), **sizes, **labels))
    with torch.no_grad():
        model.bert.embeddings.word_embeddings.weight.copy_(torch.eye(2)[[0] * 7 + [1] * 2])
        model.classifier.weight.copy_(torch.eye(2))
    model.save_pretrained(tmp_path)
    return str(tmp_path)


def test_names_are_whole_at_every_offset_of_a_text_longer_than_the_context(planted_model):
    texts = ["and " * count + "Edith Redley" + " and" * 30 for count in range(60)]
    entities = EntityRecognizer(planted_model, "cpu").find_entities(texts)
    assert [get_texts(text, entities[text]) for text in texts] == [[("Edith Redley", "name")]] * len(texts)


def test_word_pieces_are_joined_and_a_name_absorbs_its_neighbours():
    text = "J. Kesford-Lang of Acme Oslo. Rome"
    pieces = [("J", "name"), ("ford", "location"), ("Lang", "name"), ("Ac", "organization"), ("Oslo", "location")]
    pieces = [Secret(text.index(piece), text.index(piece) + len(piece), kind) for piece, kind in pieces]
    entities = join_word_pieces(text, [*pieces, Secret(len(text) - 4, len(text), "location")])
    expected = [("J. Kesford-Lang", "name"), ("Acme", "organization"), ("Oslo", "location"), ("Rome", "location")]
    assert get_texts(text, entities) == expected


def test_model_that_cannot_label_entities_is_an_error(tmp_path):
    with pytest.raises(PropMeError, match=r"must be a named-entity model.*--ner-model none"):
        EntityRecognizer(str(save_tiny_llama(tmp_path / "llama")))
    with pytest.raises(PropMeError, match=r"cannot load.*--ner-model none"):
        EntityRecognizer(str(tmp_path / "missing"))


@pytest.mark.slow
def test_default_model_finds_a_name_beyond_its_context():
    text = "We waited for the rain to stop. " * 70 + "Then Edith Redley flew to Lisbon."
    entities = EntityRecognizer("dslim/bert-base-NER", "cpu").find_entities([text])
    assert get_texts(text, entities[text]) == [("Edith Redley", "name"), ("Lisbon", "location")]
