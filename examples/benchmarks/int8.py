"""A model's three encoders in ONNX Runtime with int8 products, beside our own pass in fp32: their time and error.

It needs `pip install onnxruntime onnx onnxscript`. The package has no such option, for the reasons that this shows.
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Callable
from typing import Any

import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

from emdr2_hf import EMDR2ForOpenQA, load_questions
from emdr2_hf.modeling.fast.t5_engine import T5Engine
from emdr2_hf.modeling.fast.texts import Encoder, Texts
from measure import hardware, measure, table


class FirstOutput(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.inner(input_ids=input_ids, attention_mask=attention_mask, **types)[0]


def exported(module: nn.Module, names: list[str]) -> onnx.ModelProto:
    example = {name: torch.ones(2, 9, dtype=torch.long) for name in names}
    shapes = {name: dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for name in names}
    program = torch.onnx.export(FirstOutput(module).eval(), (), kwargs=example, dynamic_shapes=shapes, verbose=False)
    graph = program.model_proto
    del graph.graph.value_info[:]  # the quantiser infers other shapes
    return graph


def quantised(graph: onnx.ModelProto, exact_rows: int | None) -> Encoder:
    """Products with a weight of `exact_rows` rows stay in fp32."""
    exact = {weight.name for weight in graph.graph.initializer if weight.dims[:1] == [exact_rows]}
    skipped = [node.name for node in graph.graph.node if exact & set(node.input)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        quantize_dynamic(copy.deepcopy(graph), file.name, ["MatMul"], per_channel=True, nodes_to_exclude=skipped)
        session = onnxruntime.InferenceSession(file.name, options)
    return lambda inputs: torch.from_numpy(session.run(None, {k: v.numpy() for k, v in inputs.items()})[0])


@torch.no_grad()
def compare(module: Any, inputs: dict[str, Tensor], per_token: bool, *encoders: Encoder) -> list[str]:
    def job(encoder: Encoder) -> Callable[[], Tensor]:
        texts = Texts(module, lambda: encoder, inputs, module.config.hidden_size, per_token)
        return lambda: texts.run(texts.chunks())

    turns = [[measure(job(encoder), fresh_memory=False) for encoder in encoders] for _ in range(3)]
    (ours, theirs), (exact, found) = (min(t[n].seconds for t in turns) for n in (0, 1)), (c.result for c in turns[0])
    return [f"{ours:.2f}", f"{theirs:.2f} ({ours / theirs:.1f}x)", f"{(found - exact).norm() / exact.norm():.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a preset with its index")
    parser.add_argument("--questions", required=True)
    flags = parser.parse_args()
    model, questions = EMDR2ForOpenQA.from_pretrained(flags.model), load_questions(flags.questions)[:4]["question"]
    groups, t5, lines = model.retrieve(questions, 8), model.reader.seq2seq, []
    ranked = model.retriever.prepare(questions, groups)

    def named(prefix: str) -> dict[str, Tensor]:
        names = ("input_ids", "attention_mask", "token_type_ids")
        return {name: ranked[prefix + name] for name in names if prefix + name in ranked}

    for name, module, inputs, per_token in (
        ("Passage tower", model.retriever.passage_tower, named("passage_"), True),
        ("Re-ranker", model.retriever.reranker, named("passage_pair_"), False),
    ):
        started, stock = time.perf_counter(), FirstOutput(module)
        other = quantised(exported(module, list(inputs)), None)
        print(f"{name}: converted in {time.perf_counter() - started:.0f} s")
        lines.append([name, *compare(module, inputs, per_token, lambda part, stock=stock: stock(**part), other)])
    t5.encoder.set_attn_implementation("eager")  # its fused attention cannot be exported
    inputs = model.reader.prepare(questions, groups)
    graph, fast = exported(t5.encoder, list(inputs)), T5Engine(t5, False)
    for name, rows in {"Reader's encoder": None, "The same, feed-forward outputs in fp32": t5.config.d_ff}.items():
        with torch.no_grad():
            own = fast.encoder(inputs["input_ids"])
        lines.append([name, *compare(t5.encoder, inputs, True, own, quantised(graph, rows))])
    print(hardware(), table(["32 passages", "fp32, s", "int8, s", "Relative error"], lines), sep="\n\n")


if __name__ == "__main__":
    main()
