"""The files of a saved model and of an index. No others are ever written, removed or uploaded."""

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
CARD_FILE = "README.md"
TOKENIZER_FOLDERS = (
    "question_tokenizer",
    "passage_tokenizer",
    "reranker_tokenizer",
    "reader_tokenizer",
    "span_tokenizer",
)

MANIFEST_FILE = "index.json"
PASSAGES_FILE = "passages.arrow"
VECTORS_FILE = "embeddings.npy"
FAISS_FILE = "embeddings.faiss"
KEYWORDS_FILE = "keywords.arrow"
INDEX_FILES = (MANIFEST_FILE, PASSAGES_FILE, VECTORS_FILE, FAISS_FILE, KEYWORDS_FILE)
SOURCES_FILE = "sources.json"  # it holds paths of this machine, so it is neither uploaded nor downloaded

PREVIOUS_FOLDER = ".previous"  # the model that learning has replaced; it is never pushed
INDEX_FOLDER = "index"
MODEL_MANIFEST = f"{INDEX_FOLDER}/{MANIFEST_FILE}"
MODEL_INDEX_FILES = tuple(f"{INDEX_FOLDER}/{name}" for name in INDEX_FILES)
_NUMBER = "[0-9]" * 5


def weight_files(variant: str | None = None) -> list[str]:
    """Patterns for the names that transformers gives to whole and to sharded weights."""
    tag = f".{variant}" if variant else ""
    return [
        f"model{tag}.safetensors",
        f"model.safetensors.index{tag}.json",
        f"model{tag}-{_NUMBER}-of-{_NUMBER}.safetensors",
    ]


def model_files(*variants: str | None) -> list[str]:
    """Patterns for a model without its card and its index."""
    weights = [pattern for variant in dict.fromkeys(variants) for pattern in weight_files(variant)]
    return [CONFIG_FILE, GENERATION_FILE, *weights, *(f"{name}/*" for name in TOKENIZER_FOLDERS)]
