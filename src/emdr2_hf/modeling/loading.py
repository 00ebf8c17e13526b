"""Building a model from backbones, or opening a saved one."""

import copy
import json
import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel

from emdr2_hf.backbones.layers import add_lora, add_projection, load_projection
from emdr2_hf.backbones.loading import (
    SentenceModel,
    encoder_class,
    encoder_options,
    is_saved_model,
    load_cross_encoder,
    load_encoder,
    load_extractor,
    load_reader,
    origins,
    pinned_revision,
    position_limit,
    read_sentence_model,
    sort_keywords,
    without_kernels,
)
from emdr2_hf.core.devices import warn_of_fp16
from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.settings import require_setting
from emdr2_hf.core.validation import require_known
from emdr2_hf.core.words import counted
from emdr2_hf.index.store import PassageIndex
from emdr2_hf.modeling.configuration import (
    READ_BY_AUTO,
    EMDR2FiDReaderConfig,
    EMDR2RetrieverConfig,
    EMDR2SpanReaderConfig,
)
from emdr2_hf.modeling.parts import (
    STALE_INDEX,
    WHOLE,
    Fingerprint,
    has_offloaded_weights,
    parts_of,
    reader_of,
    require_consistent,
    retriever_of,
    saved_index,
    span_reader_of,
)
from emdr2_hf.processing.tokens import TextEncoder
from emdr2_hf.ranking.terms import Reranker, add_weight_parameters
from emdr2_hf.storage.digests import rounded_weights_digest, weights_digest
from emdr2_hf.storage.files import StrPath, read_json, reading
from emdr2_hf.storage.folders import (
    CARD_FILE,
    CONFIG_FILE,
    GENERATION_FILE,
    MODEL_INDEX_FILES,
    TOKENIZER_FOLDERS,
    SavedFolder,
    current,
    model_files,
    weight_files,
)
from emdr2_hf.storage.hub import hub_options, local_folder
from emdr2_hf.storage.vetting import require_self_contained

# What `from_backbones` does: a part's config worked out from its backbones, and the part built around them.


Part = TypeVar("Part", bound=PreTrainedModel)


def assemble_retriever(kind: type[Part], source: StrPath | Sequence[StrPath], keywords: dict[str, Any]) -> Part:
    settings, options = sort_keywords(keywords, EMDR2RetrieverConfig.settings)
    sources = [source] if isinstance(source, str | os.PathLike) else source
    names = [os.fspath(name) for name in sources]
    if len(names) not in (1, 2) or (len(names) == 2 and settings.get("shared_towers")):
        raise InputError("Name one encoder, or a question encoder and a passage encoder that are not shared.")
    each = encoder_options(options, len(names))
    if len(names) == 1 and is_saved_model(names[0], **each[0]):
        return kind.from_pretrained(names[0], **({"dtype": "float32"} | each[0]), **settings)

    # The weights are cast after loading, so that an index of the same encoder in fp32 is known to fit.
    dtype = None if options.get("dtype") == "auto" else options.get("dtype")
    in_fp32 = {"dtype": "float32"} if dtype else {}
    backbones = list(zip(names, each, strict=True))
    loaded = [_load_tower(name, own | in_fp32) for name, own in backbones]
    towers, encoders, extras = map(list, zip(*loaded, strict=True))
    if towers[0].config.hidden_size != towers[-1].config.hidden_size or extras[0].projections != extras[-1].projections:
        raise InputError(f"{' and '.join(names)} give vectors of different widths, or differ in their Dense modules.")

    settings = _retriever_settings(towers, extras[-1], settings)
    if not settings["shared_towers"] and len(towers) == 1:
        towers.append(copy.deepcopy(towers[0]))
    config = EMDR2RetrieverConfig(
        question_encoder=towers[0].config,
        passage_encoder=towers[1].config if len(towers) == 2 else None,
        projections=extras[0].projections or None,
        **origins(backbones),
        **settings,
    )
    model = kind(config, _towers=towers)
    for tower, extra in zip(towers, (extras[0], extras[-1]), strict=False):
        load_projection(tower, extra.weights)  # only now, since post_init draws new ones
    model.processor.encoders = {"question_tokenizer": encoders[0], "passage_tokenizer": encoders[-1]}
    if dtype:
        model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
    warn_of_fp16(model.dtype)
    return model.eval()


def attach_reranker(retriever: PreTrainedModel, source: StrPath, options: dict[str, Any]) -> None:
    """Give a retriever a cross-encoder, in place of any that it has. It takes the retriever's device and dtype."""
    config = retriever.config
    name = os.fspath(source)
    options = {key: value for key, value in options.items() if value is not None and key not in ("dtype", "device_map")}
    reranker, tokenizer = load_cross_encoder(name, **options)
    if retriever.reranker is not None:
        warn(f"{name} takes the place of the model's own re-ranker, and of the weight that it has learned for that.")
        Reranker(config).forget_weight(retriever)
    config.cross_encoder = reranker.config
    config.reranker_max_length = min(config.reranker_max_length, position_limit(reranker.config))
    origin = origins([(name, options)])
    config.reranker_base = {"name": name} | origin["base_places"][0] if origin["base_models"] else None
    retriever.reranker = reranker.to(retriever.passage_tower.device, retriever.dtype)
    retriever.processor.encoders["reranker_tokenizer"] = TextEncoder(tokenizer)
    add_lora(reranker, config.reranker_lora_rank)
    add_weight_parameters(retriever, reranker.device)
    reranker.eval()


def assemble_reader(kind: type[Part], source: StrPath, keywords: dict[str, Any]) -> Part:
    name = os.fspath(source)
    settings, options = sort_keywords(keywords, EMDR2FiDReaderConfig.settings)
    if is_saved_model(name, **options):
        return kind.from_pretrained(source, **({"dtype": "float32"} | options), **settings)
    by_name = settings.get("reader_by_name")
    if by_name:
        options |= {"revision": pinned_revision(name, options)}
    backbone, tokenizer = load_reader(name, **options)
    decoder_only = not backbone.config.is_encoder_decoder
    limit = position_limit(backbone.config)
    if decoder_only:
        lengths = {"reader_max_length": min(2048, limit), "max_answer_length": min(128, limit // 4)}
    else:
        lengths = {"reader_max_length": min(512, limit)}
    config = EMDR2FiDReaderConfig(
        seq2seq=backbone.config,
        decoder_only=decoder_only,
        base_digest=rounded_weights_digest(backbone) if by_name else None,
        untied_head=not decoder_only and _has_own_head(backbone),
        **origins([(name, options)]),
        **(lengths | settings),
    )
    model = kind(config, _seq2seq=backbone.requires_grad_(False) if by_name else backbone)
    model.processor.encoders = {"reader_tokenizer": TextEncoder(tokenizer)}
    warn_of_fp16(model.dtype)
    return model.eval()


def assemble_span_reader(kind: type[Part], name: str, keywords: dict[str, Any]) -> Part:
    settings, options = sort_keywords(keywords, EMDR2SpanReaderConfig.settings)
    if is_saved_model(name, **options):
        return kind.from_pretrained(name, **({"dtype": "float32"} | options), **settings)
    backbone, tokenizer = load_extractor(name, **options)
    config = EMDR2SpanReaderConfig(extractor=backbone.config, **origins([(name, options)]), **settings)
    model = kind(config, _extractor=backbone)
    model.processor.encoders = {"span_tokenizer": TextEncoder(tokenizer)}
    return model.eval()


def new_tower(config: PreTrainedConfig, projections: list[dict[str, Any]] | None) -> PreTrainedModel:
    auto, arguments = encoder_class(config)
    tower = auto.from_config(config, trust_remote_code=False, **arguments)
    add_projection(tower, projections)
    return tower


def _has_own_head(backbone: PreTrainedModel) -> bool:
    return backbone.get_output_embeddings().weight is not backbone.get_input_embeddings().weight


def _load_tower(name: str, options: dict[str, Any]) -> tuple[PreTrainedModel, TextEncoder, SentenceModel]:
    tower, tokenizer = load_encoder(name, **options)
    sentence_model = read_sentence_model(name, tokenizer, options)
    add_projection(tower, sentence_model.projections)
    return tower, TextEncoder(tokenizer), sentence_model


def _retriever_settings(towers: list[PreTrainedModel], extra: SentenceModel, given: dict[str, Any]) -> dict[str, Any]:
    """The caller's settings, over those that the encoders were trained with."""
    own = {"shared_towers": False, "retriever_max_length": 256} | extra.settings
    own["retriever_max_length"] = min(own["retriever_max_length"], *(position_limit(t.config) for t in towers))
    own["shared_towers"] &= len(towers) == 1
    width = extra.projections[-1]["width"] if extra.projections else towers[0].config.hidden_size
    settings = own | given
    settings.setdefault("retriever_temperature", 0.05 if settings.get("normalize") else math.sqrt(width))
    return settings


class Absent(nn.Module):
    """Stands for the backbone among the saved weights, and learns in which dtype and where it is wanted."""

    def __init__(self) -> None:
        super().__init__()
        self.absent = nn.Parameter(torch.zeros(1))


def fetch_named(reader: PreTrainedModel, options: dict[str, Any]) -> None:
    """Load the backbone that an `Absent` stands for."""
    if not isinstance(reader.seq2seq, Absent):
        return
    wanted = reader.seq2seq.absent
    config = reader.config
    (name,) = config.base_models or [""]
    (place,) = config.base_places or [{}]
    where = {key: place[key] for key in ("revision", "subfolder") if key in place}
    backbone, _ = load_reader(name, **{key: value for key, value in options.items() if key != "revision"}, **where)
    if rounded_weights_digest(backbone) != config.base_digest:
        raise InputError(f"{name} no longer has the weights that this model's reader was saved with.")
    reader.seq2seq = backbone.to(wanted.device, wanted.dtype).requires_grad_(False)
    config.seq2seq = backbone.config


def load_index(model: PreTrainedModel, folder: Path, accept_mismatch: bool) -> None:
    """Attach the folder's index, if it has one."""
    store = saved_index(folder)
    if store is None:
        return
    marked = store.manifest.stale_for
    is_stale = marked is not None and not Fingerprint(model.retriever).differences(marked)
    model.attach_index(PassageIndex(store), accept_mismatch=accept_mismatch or is_stale)
    if is_stale:
        warn(STALE_INDEX)


# Opening a saved model.


Kind = type[PreTrainedModel]
# While it loads, transformers replaces methods of its classes, and two loads that overlap leave them replaced.
_ONE_AT_A_TIME = threading.RLock()


def load_model(
    kind: Kind,
    source: StrPath,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    index: PassageIndex | Literal[False] | None = False,
    accept_mismatch: bool = False,
) -> Any:
    """`from_pretrained`. An `index` of None is the folder's own."""
    kwargs = without_kernels(kwargs)
    patterns = [CARD_FILE, *model_files(kwargs.get("variant")), *(MODEL_INDEX_FILES if index is None else ())]
    root = local_folder(source, patterns, kwargs.pop("subfolder", ""), **hub_options(kwargs))
    wants_report = kwargs.pop("output_loading_info", False)
    reranker = kwargs.pop("reranker", None)

    def read(folder: Path) -> tuple[PreTrainedModel, dict[str, Any]]:
        with _ONE_AT_A_TIME:
            model, report = _read(kind, source, folder, args, dict(kwargs))
        if index is None:
            load_index(model, folder, accept_mismatch)
        elif index is False:
            model.history.index_left_in = root.resolve()
        else:
            model.attach_index(index, accept_mismatch=accept_mismatch)
        return model, report

    (model, report), version = SavedFolder(root).open(read)
    model.history.versions[root.resolve()] = version
    if reranker:
        retriever = retriever_of(model)
        if retriever is None:
            raise InputError("A reader has no re-ranker.")
        attach_reranker(retriever, reranker, hub_options(kwargs) | {"revision": None})
    model.name_or_path = os.fspath(source)
    warn_of_fp16(model.dtype)
    return (model, report) if wants_report else model


def saved_model_type(source: StrPath) -> str | None:
    return read_json(current(local_folder(source, [CONFIG_FILE]), CONFIG_FILE)).get("model_type")


def adopt_card(model: PreTrainedModel, folder: Path) -> None:
    """Let later saves copy the folder's card, as long as the weights stay what they are."""
    if not (folder / CARD_FILE).is_file() or has_offloaded_weights(model):
        return
    saved = read_json(folder / CONFIG_FILE).get("weights_digest")
    digest = saved if saved and _has_dtype_of(saved, model) else weights_digest(model)
    model.history.card = (folder / CARD_FILE).read_text("utf-8", "replace"), digest


def _has_dtype_of(digest: str, module: PreTrainedModel) -> bool:
    return f"torch.{digest.partition(':')[0]}" == str(module.dtype)


def _read(
    kind: Kind, source: StrPath, folder: Path, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    saved = _check_folder(kind, folder, kwargs.get("variant"))
    settings = kind.config_class.settings
    config: Any = kwargs.get("config")
    if hasattr(config, READ_BY_AUTO) and config.name_or_path == str(source):
        as_read, overrides = getattr(config, READ_BY_AUTO)
        if any(as_read.get(key) != value for key, value in saved.items()):  # it is that of the save before
            del kwargs["config"]
            kwargs |= overrides
    ranks = {name: kwargs.pop(name) for name in settings if "lora" in name and name in kwargs}
    by_name = kwargs.pop("reader_by_name", None)
    options = hub_options(kwargs)
    try:
        model, report = PreTrainedModel.from_pretrained.__func__(
            kind, folder, *args, output_loading_info=True, **({"use_safetensors": True} | kwargs)
        )
    except SafetensorError as error:
        raise InputError(f"The weights (model.safetensors) of {source} are damaged or cut short: {error}") from error
    except TypeError as error:  # transformers hands the keywords that it does not know to __init__
        for key in kwargs:
            if f"unexpected keyword argument {key!r}" in str(error):
                require_known("setting", key, settings)
        raise
    missing = sorted(report["missing_keys"])
    if missing:
        lacks = counted(len(missing), "weight")
        raise InputError(f"{source} lacks {lacks} of an {kind.__name__}, such as {missing[0]}.")
    vars(model.config).pop(READ_BY_AUTO, None)
    reader = reader_of(model)
    if reader is not None:
        fetch_named(reader, options)
        reader.config.reader_by_name = reader.config.reader_by_name if by_name is None else by_name
    _complete_parts(model, folder, ranks)
    if saved["model_type"] == kind.config_class.model_type:
        adopt_card(model, folder)
    return model.eval(), report


def _check_folder(kind: Kind, folder: Path, variant: str | None) -> dict[str, Any]:
    """Refuse a folder that does not hold such a model, and return its config."""
    require_self_contained(folder, [CARD_FILE, *model_files(variant), *TOKENIZER_FOLDERS])
    config = read_json(folder / CONFIG_FILE)
    found = config.get("model_type")
    if found not in (kind.config_class.model_type, WHOLE):
        raise InputError(
            f"{folder} holds a {found} model, not an {kind.__name__}. To start from one, use from_backbones."
        )
    if not any(any(folder.glob(pattern)) for pattern in weight_files(variant)):
        raise InputError(f"{folder / weight_files(variant)[0]} is missing.")
    return config


def _complete_parts(model: PreTrainedModel, folder: Path, ranks: dict[str, int]) -> None:
    """Add what is not among the weights."""
    for part in parts_of(model):
        part.processor.encoders = {name: load_text_encoder(folder / name) for name in part.processor.folders}
    retriever = retriever_of(model)
    reader = reader_of(model)
    span_reader = span_reader_of(model)
    if retriever is not None:
        _add_adapters(model, "retriever_lora_rank", ranks, [retriever.question_tower, retriever.passage_tower])
        _add_adapters(model, "reranker_lora_rank", ranks, list(filter(None, [retriever.reranker])))
        saved = retriever.config.passage_tower_digest
        if saved and not _has_dtype_of(saved, retriever.passage_tower):
            retriever.history.before_cast = {weights_digest(retriever.passage_tower): saved}
    readers = []
    if reader is not None:
        readers.append(reader.seq2seq)
        with reading(folder / GENERATION_FILE):
            reader.generation_config = GenerationConfig.from_pretrained(folder)
    if span_reader is not None:
        readers.append(span_reader.extractor)
    if readers:
        _add_adapters(model, "reader_lora_rank", ranks, readers)


def _add_adapters(model: PreTrainedModel, name: str, ranks: dict[str, int], backbones: list[PreTrainedModel]) -> None:
    """Adapters rename the weights that they adapt, so new ones are added after loading."""
    saved = getattr(model.config, name)
    rank = ranks.get(name, saved)
    require_setting(name, rank)
    if saved not in (0, rank):
        raise InputError(f"{name} is {saved} in the saved model. To change it, start from an `emdr2 export`.")
    setattr(model.config, name, rank)
    if rank:
        for part in parts_of(model):
            require_consistent(part.config)
    if not saved:
        for backbone in dict.fromkeys(backbones):
            add_lora(backbone, rank)


def load_text_encoder(folder: Path) -> TextEncoder:
    # Without its vocabulary, a tokenizer still loads, and maps every word to the unknown token.
    with reading(folder / "tokenizer_config.json"):
        if [entry.name for entry in folder.iterdir()] == ["tokenizer_config.json"]:
            raise InputError(f"{folder / 'tokenizer.json'} is missing.")
    try:
        with reading(folder):
            return TextEncoder(AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    except InputError:
        for path in folder.glob("*.json"):  # find the file to blame
            with reading(path):
                json.loads(path.read_bytes())
        raise
