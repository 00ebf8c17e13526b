"""The method's claim: answers alone teach the retriever, also for questions that it never saw.

A passage is a name, a relation and a value. A question has the name and another word for the relation, so an untrained
encoder finds the name's four passages in any order. Nothing tells training which is right. The reader knows no names,
so it can only copy a value, and the retriever must learn from it which words mean the same. The held-out questions
are about other names.
"""

import numpy as np
import pytest
import torch
import transformers

from emdr2_hf import EMDR2ForOpenQA, EMDR2Trainer, EMDR2TrainingArguments

NAMES, VALUES = [f"name{n}" for n in range(80)], [f"value{n}" for n in range(30)]
SYNONYMS = {"home": "where", "food": "what", "birth": "when", "friend": "who"}
HELD_OUT = 100


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("task"), [*VALUES, *SYNONYMS, *SYNONYMS.values()]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *NAMES]
    unigrams = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in words)]
    transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}).save_pretrained(folder / "bert")
    transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in unigrams], extra_ids=0).save_pretrained(folder / "t5")
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=len(pieces), **shape))
    bert.embeddings.position_embeddings.weight.data.zero_()
    bert.embeddings.token_type_embeddings.weight.data.zero_()
    bert.save_pretrained(folder / "bert")
    shape = {"d_model": 32, "d_kv": 16, "num_heads": 2, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0}
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=len(unigrams), **shape))
    reading = t5.decoder.block[0].layer[1].EncDecAttention
    # As a pre-trained reader does, it favours the words that it reads.
    reading.v.weight.data, reading.o.weight.data = torch.eye(32), 5 * torch.eye(32)
    t5.save_pretrained(folder / "t5")

    random = np.random.default_rng(0)
    facts = [(name, relation, str(random.choice(VALUES))) for name in NAMES for relation in SYNONYMS]
    passages = [" ".join(fact) for fact in facts]
    asked = [{"question": f"{name} {SYNONYMS[relation]}", "answer": value} for name, relation, value in facts]
    return folder, passages, asked[HELD_OUT:], asked[:HELD_OUT]


@pytest.mark.parametrize(("objective", "least", "most"), [("emdr2", 0.3, 1), ("uniform", -1, 0.1)])
def test_held_out_recall_rises_with_the_readers_signal_and_not_with_the_control(task, tmp_path, objective, least, most):
    backbones, passages, train, held_out = task
    settings = {"pooling": "mean", "normalize": True, "shared_towers": True, "retriever_temperature": 0.1, "top_k": 4}
    settings |= {"passage_format": "{text}", "reader_template": "{question} {text}", "max_answer_length": 2}
    model = EMDR2ForOpenQA.from_backbones(backbones / "bert", backbones / "t5", objective=objective, **settings)
    model.index_passages(passages)
    rates = {"reader_learning_rate": 1e-2, "retriever_learning_rate": 1e-3}
    args = EMDR2TrainingArguments(tmp_path, max_steps=50, batch_size=16, micro_batch_size=16, dropout=False, **rates)
    scores = EMDR2Trainer(model, args, train, test_dataset=held_out).train().scores["test"]
    assert least < scores["after"]["recall@1"] - scores["before"]["recall@1"] < most
