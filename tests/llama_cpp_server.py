"""llama.cpp's server on 127.0.0.1, with a tiny model that always thinks the same thought and gives the same answer."""

import contextlib
import http.client
import itertools
import subprocess

import numpy as np

from processes import free_port
from servers import eventually

THOUGHT, ANSWER = ["Hm", "▁maybe", "▁stones"], "corn"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\nEARLIER{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)
_EARLIER = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_WIDTH = 32


def write_model(path, known_to_think):
    """Its layer adds nothing, so that each token follows from the one before. Any other byte is a token.

    The server knows that a model thinks if its template shows an earlier turn's reasoning. It then gives the
    reasoning as `reasoning_content`, and otherwise leaves it in the content, with only the closing tag.
    """
    import gguf

    script = ["<think>", *THOUGHT, "</think>", ANSWER, "<|im_end|>"]
    kinds = {"<unk>": gguf.TokenType.UNKNOWN}
    kinds |= dict.fromkeys(["<s>", "<|im_start|>", "<|im_end|>"], gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(["<think>", "</think>"], gguf.TokenType.USER_DEFINED)
    kinds |= dict.fromkeys([f"<0x{byte:02X}>" for byte in range(256)], gguf.TokenType.BYTE)
    kinds |= dict.fromkeys(["▁", *THOUGHT, ANSWER], gguf.TokenType.NORMAL)
    tokens = list(kinds)
    embeddings, head = np.zeros((2, len(tokens), _WIDTH), np.float32)
    embeddings[:, 0] = 1
    for place, (token, following) in enumerate(itertools.pairwise(script), 1):
        embeddings[tokens.index(token), place] = 1
        head[tokens.index(following), place] = 10

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_types(list(kinds.values()))
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_bos_token_id(tokens.index("<s>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_chat_template(_TEMPLATE.replace("EARLIER", _EARLIER if known_to_think else ""))
    writer.add_tensor("token_embd.weight", embeddings)
    writer.add_tensor("output.weight", head)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(_WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.zeros((_WIDTH, _WIDTH), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextlib.contextmanager
def llama_server(model, log, *flags):
    """Gives its address, once it is ready."""
    port = free_port()
    command = ["llama-server", "--model", model, "--host", "127.0.0.1", "--port", port, "--threads", 1, *flags]
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file)

    def is_ready():
        assert process.poll() is None, log.read_text()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as probe:
            try:
                probe.request("GET", "/health")
                return probe.getresponse().status == 200
            except ConnectionError:
                return False

    try:
        eventually(is_ready)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.kill()
        process.wait()
