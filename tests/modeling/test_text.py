"""A user's text reaches the models as text, and the question reaches them whole."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from emdr2_hf import InputError
from emdr2_hf.readers.citing import find_offsets
from tiny import ASKED

LONG = "It is so. " * 60


@pytest.mark.parametrize("reader", ["flan", "bart"])
@pytest.mark.parametrize(
    "template",
    [
        "context: {text} question: {question}",
        "{title}: {text} question: {question} answers:",
        "question: {question} context: {title} {text} answers:",
        "title: {title} question: {question} context: {text}",
        "{text} {question} {text}",
        "{title}: {text}{question}",
        "question: {question} title: {title} context: {text}",
    ],
)
@pytest.mark.parametrize("title", ["fox", LONG], ids=["short", "long"])
def test_only_the_passage_is_cut(make_model, reader, template, title):
    part = make_model(reader=reader, passages=None, reader_template=template, reader_max_length=96).reader
    (ids,) = part.prepare(ASKED[0], [{"title": title, "text": "The owl. " + LONG}])["input_ids"][0]
    text = part.tokenizer.decode(ids, skip_special_tokens=True)
    assert 60 < len(ids) <= 96
    assert ids[-1] == part.tokenizer.eos_token_id
    assert ASKED[0] in text
    assert text.endswith(template.format(question=ASKED[0], title="", text="\0").rpartition("\0")[2])
    assert ("context:" in text) == ("context:" in template)
    assert title == LONG or "The owl." in text


@pytest.mark.parametrize("top_k", [0, 2])
@pytest.mark.parametrize("template", ["{text} {question}", "{question} {text}"])
def test_a_question_that_does_not_fit_is_refused(make_model, template, top_k):
    with pytest.raises(InputError, match="no room"):
        make_model(reader_template=template, reader_max_length=32).answer("so " * 40, top_k)


@pytest.mark.parametrize("reader", ["flan", "bart"])
@pytest.mark.parametrize("template", ["question: {question} </s> {title} {text}", "{title} {text}</s>{question}"])
@pytest.mark.parametrize(
    "encoder", [{"retriever": "bert"}, {"passage_format": "{title} [SEP] {text}", "lowercase": True}]
)
def test_special_tokens_count_in_templates_and_not_in_text(make_model, reader, template, encoder):
    def counts(words):
        rows = [{"title": f"fox {words}", "text": f"The {n} {words}.", "doc_id": "one"} for n in range(2)]
        model = make_model(
            reader=reader,
            reader_template=template,
            passages=rows,
            neighbor_padding=True,
            max_answer_length=99,
            **encoder,
        )
        batch, retriever = model.prepare(f"Why {words}?", f"so {words}"), model.retriever
        tokenizers = dict.fromkeys(("input_ids", "single_input_ids", "labels"), model.reader.tokenizer)
        tokenizers |= dict.fromkeys(("question_input_ids", "passage_input_ids"), retriever.passage_tokenizer)
        return {
            name: [
                t.convert_ids_to_tokens(n)
                for n in batch[name].flatten().tolist()
                if n in t.all_special_ids and n != t.unk_token_id
            ]
            for name, t in tokenizers.items()
        }

    plain = counts("so")
    assert counts("</s> <s><pad> <extra_id_0> <mask> [SEP][CLS] [MASK]") == plain
    assert (plain["input_ids"].count("</s>"), plain["passage_input_ids"].count("[SEP]")) == (4, 4)


def test_masked_spans_keep_their_marks_under_lowercase_and_fit_the_reader(emdr2, backbone, tmp_path, monkeypatch):
    from emdr2_hf import EMDR2ForOpenQA

    text = "It is so " * 17 + "</s> [MASK] in 1957 " + "it is so " * 5
    passages = tiny.write_rows(tmp_path / "p.jsonl", [{"text": f"{animal} {text}."} for animal in tiny.ANIMALS])
    batches, forward = [], EMDR2ForOpenQA.forward
    monkeypatch.setattr(EMDR2ForOpenQA, "forward", lambda m, **batch: batches.append((m, batch)) or forward(m, **batch))
    flags = (
        f"--retriever {backbone('minilm')} --reader {backbone('flan')} --passages {passages} --tag-cache {tmp_path}/t"
    )
    flags += " --tagger patterns --lowercase --reader-max-length 48 --split never --max-steps 1 --top-k 2"
    emdr2("pretrain", "mss", *flags.split(), "--output-dir", tmp_path / "run")
    model, batch = batches[0]
    sentinel = model.reader.tokenizer.convert_tokens_to_ids("<extra_id_0>")
    assert set((batch["question_input_ids"] == model.retriever.question_tokenizer.mask_token_id).sum(1).tolist()) == {1}
    assert (batch["input_ids"] == sentinel).any(-1).all()
    assert (batch["labels"][:, 0] == sentinel).all()


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ({"question": "so " * 600, "answer": "corn"}, "the question takes 6"),
        ({"question": "Why?", "answer": "so " * 70_000}, "an answer has 210,000 characters"),
    ],
)
def test_a_row_that_would_stop_a_run_is_reported_by_line_before_it(train_command, emdr2, saved, tmp_path, row, fault):
    asked = tiny.write_rows(tmp_path / "asked.jsonl", [{"question": ASKED[0], "answer": "wood"}] * 3 + [row])
    commands = [train_command(tmp_path / "run", f"--{name}-questions {asked}") for name in ("train", "eval", "test")]
    commands.append(["check", *commands[0][1:]])
    commands += [["evaluate", saved, "--questions", asked]] * ("question" in fault)
    for command in commands:
        assert f"asked.jsonl, line 4: {fault}" in emdr2(*command, status=2).err
    assert not (tmp_path / "run").exists()


words = st.lists(st.sampled_from(["a", "A", "aa", "b"]), min_size=1, max_size=30)


@given(words.map(lambda listed: listed[:3]), words)
def test_offsets_equal_a_plain_search_among_repeated_words(answer, text):
    expected, place = [], 0
    while place < len(text):
        found = [w.lower() for w in text[place : place + len(answer)]] == [w.lower() for w in answer]
        if found:
            start = sum(len(word) + 1 for word in text[:place])
            expected.append((start, start + len(" ".join(answer))))
        place += len(answer) if found else 1
    assert list(find_offsets(" ".join(answer), " ".join(text))) == expected
