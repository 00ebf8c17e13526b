"""Tiny real backbones with random weights, and a small corpus in their vocabulary."""

import json
import re
import string

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

ANIMALS = ["fox", "owl", "eel", "bee", "yak", "hen"]
PLACES = ["wood", "barn", "river", "garden", "hill", "yard"]
FOODS = ["mice", "moths", "worms", "nectar", "grass", "corn"]
PASSAGES = [
    {"id": f"{animal}-{topic}", "title": animal, "text": text + " It is so." * ((number * 3 + len(topic)) % 7)}
    for number, (animal, place, food) in enumerate(zip(ANIMALS, PLACES, FOODS, strict=True))
    for topic, text in (("home", f"The {animal} lives in the {place}."), ("meal", f"The {animal} eats {food}."))
]
QUESTIONS = [
    {"question": question, "answers": [answer]}
    for animal, place, food in zip(ANIMALS, PLACES, FOODS, strict=True)
    for question, answer in (
        (f"Where does the {animal} live?", f"in the {place}"),
        (f"What does the {animal} eat?", food),
    )
]
UNANSWERABLE = [{"question": f"What does the {animal} say?", "unanswerable": True} for animal in ("fox", "owl", "hen")]
ASKED = [row["question"] for row in QUESTIONS]
GOLD = [row["answers"][0] for row in QUESTIONS]

_WORDS = sorted(set(re.findall(r"[A-Za-z]+", json.dumps([PASSAGES, QUESTIONS]) + " context")))
_CHARACTERS = string.ascii_letters + string.digits + ".,:?'-"
_ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def word_pieces():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(word.lower() for word in _WORDS)]
    pieces += [prefix + character for character in _CHARACTERS.lower() for prefix in ("", "##")]
    return transformers.BertTokenizer(vocab={piece: n for n, piece in enumerate(dict.fromkeys(pieces))})


def _unigrams():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *(f"▁{word}" for word in _WORDS), *_CHARACTERS]
    return transformers.T5Tokenizer(vocab=[(piece, -1.0) for piece in pieces], extra_ids=8)


def _bytes():
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    return transformers.RobertaTokenizer(vocab={piece: n for n, piece in enumerate(pieces)}, merges=[])


def _encoder(model_class, **settings):
    tokenizer = word_pieces()
    config = model_class.config_class(vocab_size=len(tokenizer), initializer_range=0.3, **settings)
    return model_class(config), tokenizer


def _roberta_for_spans():
    tokenizer = _bytes()
    shape = _ENCODER | {"vocab_size": len(tokenizer), "max_position_embeddings": 130, "initializer_range": 0.3}
    return transformers.RobertaForQuestionAnswering(transformers.RobertaConfig(**shape)), tokenizer


def _number_finder():
    """A span reader whose weights are set so that it is sure of every digit, and otherwise finds no answer."""
    model, tokenizer = _encoder(transformers.BertForQuestionAnswering, **_ENCODER)
    for name, weight in model.named_parameters():
        weight.data.fill_("LayerNorm.weight" in name)
    words = model.bert.embeddings.word_embeddings.weight.data
    for token, row in tokenizer.get_vocab().items():
        words[row, 0 if token[-1].isdigit() else 1 if token == "[CLS]" else 2] = 1
    model.qa_outputs.weight.data[:, :3] = torch.tensor([1.5, 0.0, -1.5])
    return model, tokenizer


def _t5(model_class=transformers.T5ForConditionalGeneration, untied=False):
    tokenizer = _unigrams()
    shape = {"d_model": 24, "d_kv": 8, "num_heads": 2, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 0}
    flan = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if untied else {}
    model = model_class(model_class.config_class(vocab_size=len(tokenizer), **shape, **flan))
    if untied:  # the config's flag alone leaves the head tied
        model.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(model.lm_head.weight))
        model._tied_weights_keys = {k: v for k, v in model._tied_weights_keys.items() if k != "lm_head.weight"}
    return model, tokenizer


def _bart(model_class=transformers.BartForConditionalGeneration):
    tokenizer = _bytes()
    halves = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    shape = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in halves.items()}
    config = model_class.config_class(vocab_size=len(tokenizer), d_model=24, init_std=0.3, **shape)
    return model_class(config), tokenizer


def _causal(chat):
    """A Llama with a chat template, or a GPT-2, which has neither that nor a padding token."""
    vocab = {piece: n for n, piece in enumerate(["<|end|>", "<|turn|>", *sorted(ByteLevel.alphabet())])}
    special = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|end|>")
    tokenizer = transformers.GPT2Tokenizer(vocab=vocab, merges=[], extra_special_tokens=["<|turn|>"], **special)
    shared = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
    if not chat:
        config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=512, **shared)
        return transformers.GPT2LMHeadModel(config), tokenizer
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
        "{{ m.content[0].text }}{% endif %}<|turn|>\n{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_ENCODER, **shared)), tokenizer


BUILDERS = {
    "bert": lambda: _encoder(transformers.BertModel, **_ENCODER),
    "minilm": lambda: _encoder(transformers.BertModel, **_ENCODER),
    "distilbert": lambda: _encoder(transformers.DistilBertModel, dim=16, n_layers=2, n_heads=2, hidden_dim=24),
    "mpnet": lambda: _encoder(transformers.MPNetModel, **_ENCODER),
    "xlm-roberta": lambda: _encoder(transformers.XLMRobertaModel, pad_token_id=0, **_ENCODER),
    "dpr-question": lambda: _encoder(transformers.DPRQuestionEncoder, **_ENCODER),
    "dpr-context": lambda: _encoder(transformers.DPRContextEncoder, **_ENCODER),
    "t5": _t5,
    "flan": lambda: _t5(untied=True),
    "mt5": lambda: _t5(transformers.MT5ForConditionalGeneration, untied=True),
    "bart": _bart,
    "pegasus": lambda: _bart(transformers.PegasusForConditionalGeneration),
    "cross": lambda: _encoder(transformers.BertForSequenceClassification, num_labels=1, **_ENCODER),
    "chat": lambda: _causal(chat=True),
    "gpt2": lambda: _causal(chat=False),
    "span": lambda: _encoder(transformers.BertForQuestionAnswering, **_ENCODER),
    "span-roberta": _roberta_for_spans,
    "numbers": _number_finder,
}


def save_backbone(name, folder):
    with torch.random.fork_rng():
        torch.manual_seed(list(BUILDERS).index(name))
        model, tokenizer = BUILDERS[name]()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if name == "minilm":  # the files of a sentence-transformers model
        kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        modules = [
            {"name": kind, "type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in kinds.items()
        ]
        (folder / "1_Pooling").mkdir()
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling/config.json").write_text(
            json.dumps({"word_embedding_dimension": 16, "pooling_mode_mean_tokens": True})
        )
        (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 128}))


def token_classifier(folder):
    """A tagger for which every word is a name."""
    tokenizer = word_pieces()
    config = transformers.BertConfig(vocab_size=len(tokenizer), id2label={0: "O", 1: "B-PER"}, **_ENCODER)
    tagger = transformers.BertForTokenClassification(config)
    tagger.classifier.bias.data[1] = 100
    tagger.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
