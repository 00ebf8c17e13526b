"""BM25: its terms, its scores beside bm25s's, and its saved form."""

import bm25s
import numpy as np
import pyarrow as pa
import pytest
import Stemmer
from hypothesis import given
from hypothesis import strategies as st

from emdr2_hf import EMDR2ForOpenQA, load_passages, load_questions, metrics
from emdr2_hf.index.bm25 import BM25, Analysis, Keywords, Postings
from emdr2_hf.index.corpus import Corpus
from tiny import ASKED, PASSAGES

WORDS = ["fox", "Foxes", "the", "owl", "running", "x", "7", "café", "北京", "barn. The", "eel.\n\n"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=9).map(" ".join)


def search(passages, by_sentence=False, **analysis):
    kind = Keywords(Analysis(**analysis), by_sentence)
    return BM25(kind, Postings.of(kind, [("", text) for text in passages]))


@pytest.mark.parametrize(
    ("question", "wanted", "others"),
    [
        ("C# developers", "We hire C# developers", ["We hire C++ developers", "We hire R developers"]),
        ("C++ developers", "We hire C++ developers", ["We hire C developers", "We hire C# developers"]),
        ("R developers", "We hire R developers", ["We hire C++ developers", "We hire C# developers"]),
        ("cafe", "Le café ferme", ["Le bar ferme"]),
        ("CAFÉ", "Le cafe\u0301 ferme", ["Le bar ferme"]),
        ("strasse in Lodz", "Die Straße, Łódź", ["Der Weg"]),
        ("finance", "ﬁnance", ["fiancé"]),
        ("ABC", "ＡＢＣ", ["ABD"]),
        ("m2", "40 m²", ["40 m"]),
        ("C#", "New in C#9", ["New in C 9"]),
        ("Acme", "Acme™ glue", ["Other glue"]),
        ("किताब", "किताब मेज़ पर है", ["कुतुब मेज़ पर है"]),
        ("мой", "мой дом", ["мои дома"]),
        ("上海", "我住在上海市", ["我住在海上市"]),
        ("猫", "我的猫很小", ["我的狗很小"]),
        ("1937", "该桥于1937年通车", ["该桥于1938年通车"]),
        ("コーヒー", "私はコーヒーが好きです", ["私はコピーが好きです"]),
        ("กรุงเทพ", "ฉันอยู่ที่กรุงเทพมหานคร", ["ฉันอยู่ที่เชียงใหม่"]),
        ("What's Kim's size, S?", "Size S", ["Sam's size"]),
    ],
)
def test_a_keyword_finds_its_passage(question, wanted, others):
    own, *rest = search([wanted, *others]).scores(question)
    assert own > max(rest)


def test_the_language_chooses_the_stemmer():
    found = [search(["Die Häuser", "Der Baum"], language=name).scores("Haus")[0] for name in ("german", "english")]
    assert list(map(bool, found)) == [True, False]


def test_a_corpus_of_stop_words_alone(make_model):
    model = make_model(passages=["the", "it is", "?"], lexical="bm25", scorers=["sentence_bm25"])
    model.add_passages(["a"])
    assert [hit.scores["bm25"] for hit in model.retrieve("the fox", 4)] == [0] * 4


@given(passages=st.lists(texts, max_size=6), question=texts)
def test_simple_tokens_score_as_bm25s_does(passages, question):
    passages, pattern = [*passages, "fox"], r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]{2,}|\d"
    options = {"token_pattern": pattern, "stemmer": Stemmer.Stemmer("english"), "show_progress": False}
    stock = bm25s.BM25(k1=0.9, b=0.4)
    stock.index(bm25s.tokenize(passages, **options), show_progress=False)
    expected = stock.get_scores_from_ids(stock.get_tokens_ids(bm25s.tokenize(question, return_ids=False, **options)[0]))
    np.testing.assert_allclose(search(passages, tokens="simple").scores(question), expected, rtol=1e-5)


@given(
    old=st.lists(texts, min_size=1, max_size=6),
    new=st.lists(texts, max_size=4),
    by_sentence=st.booleans(),
    data=st.data(),
)
def test_an_edited_index_scores_as_a_fresh_one(old, new, by_sentence, data):
    kept = data.draw(st.lists(st.sampled_from(range(len(old))), min_size=1, unique=True))
    sources, added = data.draw(st.permutations([*kept, *[-1] * len(new)])), iter(new)
    kind, now = Keywords(Analysis(), by_sentence), [next(added) if row < 0 else old[row] for row in sources]
    before, more = (Postings.of(kind, [("", text) for text in group]) for group in (old, new))
    edited, fresh = BM25(kind, before.rearranged(np.array(sources), more)), search(now, by_sentence)
    for word in WORDS:
        np.testing.assert_array_equal(edited.scores(word), fresh.scores(word))


@pytest.fixture
def indexed(monkeypatch):
    """The passages whose keywords are read from now on."""
    seen, units = [], Keywords.units
    monkeypatch.setattr(Keywords, "units", lambda self, title, text: seen.append(text) or units(self, title, text))
    return seen


def test_keywords_are_saved_and_an_edit_reads_only_what_is_new(make_model, tmp_path, indexed):
    model = make_model(lexical="bm25", scorers=["sentence_bm25"])
    model.save_pretrained(tmp_path)
    indexed.clear()
    loaded = EMDR2ForOpenQA.from_pretrained(tmp_path)
    assert loaded.retrieve(ASKED) == model.retrieve(ASKED)
    assert not any(postings.units.flags.writeable for postings in loaded.index.store.corpus.postings.values())
    loaded.add_passages(["The zebra eats clover."])
    loaded.remove_passages(PASSAGES[0]["id"])
    assert loaded.retrieve("zebra clover", 12, where={"id": "0"})[0].scores["sentence_bm25"] > 0
    assert indexed == ["The zebra eats clover."] * 2


def test_a_trained_model_has_its_keywords(train, tmp_path, indexed):
    train("--lexical bm25")
    assert len(indexed) == len(PASSAGES)
    assert EMDR2ForOpenQA.from_pretrained(tmp_path / "run").retrieve("fox")[0].scores["bm25"] > 0
    assert len(indexed) == len(PASSAGES)


@pytest.mark.parametrize("fault", ["cut", "foreign"])
def test_keywords_that_do_not_fit_are_made_again(make_model, tmp_path, fault):
    model = make_model(lexical="bm25")
    model.save_pretrained(tmp_path / "own")
    make_model(passages=PASSAGES[::-1], lexical="bm25").save_pretrained(tmp_path / "other")
    own, other = (tmp_path / name / "index/keywords.arrow" for name in ("own", "other"))
    own.write_bytes(own.read_bytes()[:-300] if fault == "cut" else other.read_bytes())
    with pytest.warns(UserWarning, match="keywords.arrow cannot be used"):
        assert EMDR2ForOpenQA.from_pretrained(tmp_path / "own").retrieve(ASKED) == model.retrieve(ASKED)


@pytest.mark.parametrize(("tokens", "recall"), [("simple", 58.8), ("unicode", 58.8)])
def test_bm25_reaches_its_known_recall_on_sleepqa(real_data, tokens, recall):
    passages, questions = load_passages(real_data / "sleepqa/corpus.tsv"), load_questions(real_data / "sleepqa/dev.csv")
    scores = Corpus(pa.table(passages[:])).bm25(Keywords(Analysis(tokens=tokens))).scores
    found = [metrics.has_answer(passages[int(scores(q["question"]).argmax())]["text"], q["answers"]) for q in questions]
    assert sum(found) / 5 == pytest.approx(recall, abs=0.1)
