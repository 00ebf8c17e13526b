"""Models of the real shapes with random weights, and passages and questions for them. Nothing is downloaded.

Time and memory do not depend on the weights' values, except that a random reader writes until its length limit.
"""

import argparse
from pathlib import Path

from emdr2_hf.cli.trials import TINY, Shape, write_backbones, write_data

HALF = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
SHAPES = {
    "tiny": TINY,
    # all-MiniLM-L6-v2 and flan-t5-small
    "small": Shape(
        {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536},
        {"d_model": 512, "num_heads": 6, "d_ff": 1024, "num_layers": 8, "feed_forward_proj": "gated-gelu"},
        words=32_122,
    ),
    # bert-base and t5-base
    "paper": Shape({}, {"d_model": 768, "num_heads": 12, "d_ff": 3072, "num_layers": 12}, words=32_122),
    # the authors' checkpoints, as `emdr2 convert emdr2` writes their reader
    "released": Shape(
        {},
        {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in HALF.items()}
        | {"d_model": 768, "max_position_embeddings": 512, "attention_dropout": 0.1, "encoder_no_repeat_ngram_size": 0},
        words=30_714,
        reader_type="blenderbot",
    ),
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--passages", type=int, default=2000)
    parser.add_argument("--tokens", type=int, nargs=2, default=(110, 190), help="the range of the passages' lengths")
    flags = parser.parse_args(argv)
    write_backbones(flags.folder, SHAPES[flags.shape])
    write_data(flags.folder, SHAPES[flags.shape], flags.passages, flags.tokens)


if __name__ == "__main__":
    main()
