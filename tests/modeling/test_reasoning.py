"""A thinking model's reasoning is never its answer, here or on a server."""

import itertools
import math

import pytest
import torch
import transformers
from tokenizers import AddedToken

from emdr2_hf import (
    EMDR2FiDReader,
    EMDR2Trainer,
    EMDR2TrainingArguments,
    EndpointReader,
    InputError,
    Passage,
    evaluate_model,
    generate_questions,
)
from emdr2_hf.processing.inputs import Example
from emdr2_hf.processing.reader_inputs import without_reasoning
from emdr2_hf.storage.digests import Journal
from endpoints import Scripted, chat
from tiny import ASKED, QUESTIONS

EXAMPLE = Example("What does the hen eat?", [Passage(id="", title="", text="The hen eats corn.")], "corn")


def teach(model, folder, teacher):
    args = EMDR2TrainingArguments(folder / "run", max_steps=1, batch_size=12, cache_dir=folder / "cache")
    EMDR2Trainer(model, args, QUESTIONS, teacher=teacher).train()


@pytest.fixture(scope="module", params=["in the prompt", "in the prompt, special", "in the reply, special"])
def thinker(request, backbone, tmp_path_factory):
    """The folder of a Llama in which each token follows from the one before: it thinks "Hm?" and answers "corn"."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(backbone("chat"))
    special = "special" in request.param
    tokenizer.add_tokens([AddedToken(tag, special=special) for tag in ("<think>", "</think>")], special)
    if "prompt" in request.param:
        tokenizer.chat_template = tokenizer.chat_template.replace("assistant: ", "assistant: <think>")
    shape = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=0, **shape))
    for name, weight in model.named_parameters():
        weight.data.fill_("norm" in name)
    script = tokenizer(" <think>Hm?</think>\ncorn<|turn|>").input_ids
    for place, (token, following) in enumerate(itertools.pairwise(script)):
        model.model.embed_tokens.weight.data[token, place] = 1
        model.lm_head.weight.data[following, place] = 2
    folder = tmp_path_factory.mktemp("thinker")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


STEP = 8 - math.log(math.exp(8) + 259)  # the log-probability of each token of its script


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("corn", "corn"),
        ("Stones?\n</think>\n\ncorn", "corn"),
        (" <think>Stones?</think>corn", "corn"),
        ("<think></think>corn", "corn"),
        ("<think>Stones?</think><think>Or", ""),
        ("Stones?</think>No, wait.</think>corn", "corn"),
        ("Let me see.\n<think>Stones", ""),
        ("I am inside <think>, where nobody reads what I write.</think>corn", "corn"),
        ("[THINK]Stones?[/THINK]corn", "corn"),
        ("<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>corn", "corn"),
        ("Between <think> and </think>.", "Between <think> and </think>."),
        ("The tag <think>", "The tag <think>"),
    ],
)
def test_the_answer_is_what_follows_the_reasoning(reply, answer):
    assert without_reasoning(reply).strip() == answer


def test_a_local_models_answer_and_score_leave_its_reasoning_out(model, thinker):
    answer = model.answer(ASKED[0], reader=thinker)
    assert (answer.text, answer.truncated) == ("corn", False)
    assert answer.score == pytest.approx(len("\ncorn.") * STEP, abs=1e-3)
    with pytest.warns(UserWarning, match="ran out of tokens .* --max-answer-length"):
        answer = model.answer(ASKED[0], reader=thinker, max_answer_length=3)
    assert (answer.text, answer.truncated) == (None, True)
    assert model.answer(ASKED[0], reader=thinker, max_answer_length=8).text in ("co", "cor")
    assert [reply.text for reply in EMDR2FiDReader.from_backbones(thinker).write(["Ask."], 48)] == ["corn"]


def test_a_local_teacher_judges_an_answer_after_the_reasoning(thinker):
    reader = EMDR2FiDReader.from_backbones(thinker)
    stock = transformers.AutoModelForCausalLM.from_pretrained(thinker)
    ids = reader.tokenizer("<think>\n</think>\n\ncorn<|turn|>", return_tensors="pt").input_ids
    labels = torch.cat([torch.full_like(ids[:, :-5], -100), ids[:, -5:]], 1)
    assert reader.log_likelihoods([EXAMPLE]) == [[pytest.approx(-5 * stock(ids, labels=labels).loss.item(), abs=1e-3)]]


def test_a_local_generator_that_never_stops_thinking_says_so(make_model, thinker):
    generator = EMDR2FiDReader.from_backbones(thinker, max_answer_length=2)
    generator.generation_config.suppress_tokens = [generator.tokenizer.convert_tokens_to_ids("</think>"), 0, 1]
    with pytest.raises(InputError, match=r"ran out of tokens.*--max-answer-length"):
        generate_questions(make_model(), generator, 2)


@pytest.mark.parametrize(
    "reply",
    [
        chat("Stones?\n</think>\ncorn"),
        chat("corn", reasoning_content="Stones?"),
        chat("corn", reasoning="corn"),
        chat([{"type": "thinking", "text": "Stones?"}, {"type": "text", "text": "co"}, {"type": "text", "text": "rn"}]),
        chat([{"type": "text", "text": "<think>Stones?</think>"}, "corn"]),
    ],
)
def test_a_servers_answer_is_read_in_any_form(reply):
    with Scripted(lambda _: reply) as server:
        reader = EndpointReader(server.url, "m")
        assert reader.answer([EXAMPLE])[0].text == reader.write(["Ask."], 48)[0].text == "corn"
        assert reader.log_likelihoods([EXAMPLE]) == [[0]]


@pytest.mark.parametrize(
    "reply",
    [
        chat("", "length", reasoning_content="Stones"),
        chat(None, "length", reasoning="Stones"),
        chat("Stones", "length", reasoning_content="Stones"),
        chat("<think>Stones", "length"),
        chat("Stones", "length"),
    ],
)
def test_a_server_that_runs_out_of_tokens_gives_no_answer_no_score_and_no_question(model, tmp_path, reply):
    with Scripted(lambda prompt: chat("Easy.</think>4") if "two and two" in prompt else reply) as server:
        reader = EndpointReader(server.url, "m")
        with pytest.warns(UserWarning, match="ran out of tokens"):
            assert evaluate_model(model, [{"question": "Eh?", "answer": "Stones"}], reader=reader).scores["f1"] == 0
            with pytest.raises(InputError, match=r"m ran out of tokens .* --max-answer-length"):
                teach(model, tmp_path, reader)
        with pytest.raises(InputError, match=r"ran out of tokens.*--max-answer-length"):
            generate_questions(model, reader)
    assert not list((tmp_path / "cache").rglob("*.jsonl"))


def test_scores_in_the_first_form_of_the_cache_are_not_used(model, tmp_path):
    keys = [
        [row["question"], row["answers"][0], passage.title, passage.text]
        for row in QUESTIONS
        for passage in model.retrieve(row["question"], 12)
    ]
    with Scripted(lambda _: chat("corn")) as server:
        teacher = EndpointReader(server.url, "m")
        old = Journal(tmp_path / "cache", "teachers", teacher.identity())
        old.get(keys, lambda key: key, lambda new: [math.log(0.01)] * len(new), 32)
        teach(model, tmp_path, teacher)
    assert sum("messages" in body for _, body in server.requests) == 12 * 3
