"""The method as loops over stock transformers, one text at a time. It uses nothing of the package."""

import torch
from torch.nn import functional
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoTokenizer
from transformers.modeling_outputs import BaseModelOutput


class Plain:
    """`sentence` is sentence-transformers' way: one tower, mean pooling, unit vectors. Otherwise it is the paper's."""

    def __init__(self, retriever, reader, sentence=True, prior_weight=1.0):
        self.question_tower = AutoModel.from_pretrained(retriever)
        self.passage_tower = self.question_tower if sentence else AutoModel.from_pretrained(retriever)
        self.seq2seq = AutoModelForSeq2SeqLM.from_pretrained(reader, attn_implementation="eager")
        self.retriever_tokenizer = AutoTokenizer.from_pretrained(retriever)
        self.tokenizer = AutoTokenizer.from_pretrained(reader)
        self.sentence, self.prior_weight = sentence, prior_weight

    def embed(self, tower, *texts):
        states = tower(**self.retriever_tokenizer(*texts, return_tensors="pt")).last_hidden_state[0]
        return functional.normalize(states.mean(0), dim=0) if self.sentence else states[0]

    def embed_passage(self, passage):
        title, text = passage["title"], passage["text"]
        return self.embed(self.passage_tower, *([f"{title}. {text}"] if self.sentence else [title, text]))

    def scores(self, question, passages):
        return torch.stack([self.embed_passage(p) for p in passages]) @ self.embed(self.question_tower, question)

    def log_prior(self, question, passages):
        temperature = 0.05 if self.sentence else self.question_tower.config.hidden_size**0.5
        return (self.scores(question, passages) / temperature).log_softmax(0)

    def input_ids(self, question, passage):
        text = f"question: {question} title: {passage['title']} context: {passage['text']}"
        return self.tokenizer(text, return_tensors="pt").input_ids

    def labels(self, answer):
        return self.tokenizer(text_target=answer, return_tensors="pt").input_ids

    def evidence(self, question, passages, log_prior):
        states = [self.seq2seq.get_encoder()(self.input_ids(question, p)).last_hidden_state for p in passages]
        bias = torch.cat([prior.expand(s.shape[1]) for s, prior in zip(states, log_prior.detach(), strict=True)])
        inputs = {"encoder_outputs": BaseModelOutput(last_hidden_state=torch.cat(states, 1))}
        return inputs | ({"attention_mask": self.prior_weight * bias[None, None, None]} if self.prior_weight else {})

    def token_log_probs(self, answer, **inputs):
        labels = self.labels(answer)
        return self.seq2seq(**inputs, labels=labels).logits[0].log_softmax(-1).gather(1, labels.T)[:, 0]

    def alone(self, question, passages, answer):
        """Log p(answer token | one passage), [passages, tokens]."""
        return torch.stack([self.token_log_probs(answer, input_ids=self.input_ids(question, p)) for p in passages])

    def losses(self, questions, groups, answers, objective):
        fused, marginals = [], []
        for question, passages, answer in zip(questions, groups, answers, strict=True):
            log_prior = self.log_prior(question, passages)
            fused.append(self.token_log_probs(answer, **self.evidence(question, passages, log_prior)))
            alone = self.alone(question, passages, answer).detach().double()
            if objective == "emdr2":
                alone = alone.sum(1, keepdim=True)
            marginals.append((alone.exp() * log_prior.exp()[:, None]).sum(0).log().float())
        return -torch.cat(fused).mean(), -torch.cat(marginals).mean()

    @torch.no_grad()
    def greedy(self, question, passages, limit):
        """The answer's tokens and their log-probability, with no cache."""
        evidence = self.evidence(question, passages, self.log_prior(question, passages))
        ids, total = [self.seq2seq.config.decoder_start_token_id], 0.0
        while len(ids) <= limit and self.tokenizer.eos_token_id not in ids[1:]:
            best = self.seq2seq(**evidence, decoder_input_ids=torch.tensor([ids])).logits[0, -1].log_softmax(0).max(0)
            ids.append(int(best.indices))
            total += float(best.values)
        return ids, total


def gradients(module):
    return {name: p.grad for name, p in module.named_parameters() if p.grad is not None}


def assert_same_gradients(ours, theirs):
    found, expected = gradients(ours), gradients(theirs)
    assert expected
    scale = max(float(gradient.abs().max()) for gradient in expected.values())
    assert scale > 0
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4 * scale)
