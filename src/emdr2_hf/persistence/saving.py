"""Writing a model's folder, and uploading it."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import EvalResult
from transformers import PreTrainedModel

from emdr2_hf._files import current, read_json, staged
from emdr2_hf.configuration import require_consistent
from emdr2_hf.errors import InputError, require_known, warn
from emdr2_hf.hub.card import model_card, renamed
from emdr2_hf.hub.layout import CARD_FILE, CONFIG_FILE, INDEX_FOLDER, MODEL_INDEX_FILES, MODEL_MANIFEST, model_files
from emdr2_hf.hub.upload import Repository
from emdr2_hf.interfaces import parts_of, reader_of, retriever_of
from emdr2_hf.persistence.calibrations import current_calibration
from emdr2_hf.persistence.fingerprint import Fingerprint, weights_digest
from emdr2_hf.persistence.indexes import save_index
from emdr2_hf.persistence.records import (
    WHOLE,
    records,
    replaced_files,
    require_nothing_lost,
    saved_config,
    saved_variant,
    setting,
)
from emdr2_hf.persistence.references import weights_to_save
from emdr2_hf.persistence.unchanged import link_unchanged_weights

_SAVE_OPTIONS = ("max_shard_size", "state_dict", "variant")
_PUSH_OPTIONS = ("private", "token", "commit_message", "commit_description", "revision", "create_pr", "replace_card")


def push_model(model: PreTrainedModel, repo_id: str, options: dict[str, Any], with_index: bool = False) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return str(save_model(model, Path(folder), True, True, options | {"repo_id": repo_id}, with_index))


def save_model(
    model: PreTrainedModel,
    folder: Path,
    is_main_process: bool,
    push: bool,
    options: dict[str, Any],
    with_index: bool | None = None,
) -> str | None:
    """`save_pretrained`. With `push`, it returns the commit's URL."""
    for key in options:
        require_known("option", key, (*_SAVE_OPTIONS, *_PUSH_OPTIONS, "repo_id", "overwrite"))
    if not is_main_process:
        return None
    name = options.get("repo_id", folder.resolve().name)
    push_options = {key: options[key] for key in _PUSH_OPTIONS if key in options}
    repository = Repository(name, bool(with_index), **push_options) if push else None
    name = repository.name if repository else name
    if model.config.model_type != WHOLE and not options.get("overwrite"):
        _require_no_whole_model(model, folder, saved_config(folder))
        _require_no_whole_model(model, name, repository.read(CONFIG_FILE) if repository else None)
    _write(model, folder, name, options, with_index)
    if repository is None:
        return None
    if getattr(model, "index", None) and not with_index:
        logging.getLogger(__name__).warning(
            "The passages and their index were not uploaded; with_index=True uploads them."
        )
    return upload_model(model, repository, folder, bool(with_index))


def upload_model(model: PreTrainedModel, repository: Repository, folder: Path, with_index: bool) -> str:
    """Upload the folder that the model was saved to."""
    files = [CARD_FILE, *model_files(None, model.config.weights_variant, saved_variant(repository.read(CONFIG_FILE)))]
    if with_index:
        return repository.upload(folder, [*files, *MODEL_INDEX_FILES])
    earlier = repository.read(MODEL_MANIFEST)
    objection = _against_index(json.loads(earlier), model, repository.name) if earlier else None
    if objection is None:
        return repository.upload(folder, files)
    url = repository.upload(folder, files, removed=MODEL_INDEX_FILES)
    warn(
        f"The index in {repository.name} {objection}, so the same commit removed it. It stays in the repository's "
        "history."
    )
    return url


def _against_index(theirs: dict[str, Any], model: PreTrainedModel, repository: str) -> str | None:
    """Why the index that a repository has, given by its manifest, cannot stay beside this model."""
    encoders = [theirs.get("encoder"), theirs.get("stale_for")]
    if model.config.model_type != WHOLE or Fingerprint(model.retriever).values not in encoders:
        return "did not fit the new weights"
    ours, left_in = {}, model.history.index_left_in
    if model.index:
        ours = vars(model.index.store.manifest)
    elif left_in and model.name_or_path == repository:
        ours = theirs
    elif left_in and current(left_in, MODEL_MANIFEST).exists():
        ours = read_json(current(left_in, MODEL_MANIFEST))
    same = all(ours.get(name) == theirs.get(name) for name in ("corpus", "columns"))
    return None if same else "held other passages than this model does"


def card_of(model: PreTrainedModel, name: str, sections: str = "", results: list[EvalResult] | None = None) -> str:
    configs = [part.config for part in parts_of(model)]
    rerankers = [base["name"] for config in configs if (base := getattr(config, "reranker_base", None))]
    bases = [base for config in configs for base in config.base_models or ()] + rerankers
    return model_card(
        type(model).__name__, name, bases, [getattr(c, "converted_from", None) for c in configs], sections, results
    )


def _write(model: PreTrainedModel, folder: Path, name: str, options: dict[str, Any], with_index: bool | None) -> None:
    config, whole, index = model.config, model.config.model_type == WHOLE, getattr(model, "index", None)
    with staged(folder, replaced_files(folder, options.get("variant"), whole)) as staging:
        fingerprint = _write_parts(model, staging)
        if current_calibration(model) is None and getattr(config, "min_confidence", None) and not config.choice:
            warn(
                "This model has a min_confidence but no calibration. It answers once you calibrate it or set that to 0."
            )
        has_own_layout = any(options.get(key) is not None for key in _SAVE_OPTIONS)
        options = {"state_dict": weights_to_save(model)} | options
        if whole and fingerprint:
            save_index(model, fingerprint, folder, staging, with_index)
        config.weights_digest = weights = weights_digest(model)
        config.content_digest = xxhash.xxh3_128_hexdigest(b"".join([weights.encode(), *records(staging).values()]))
        config.weights_variant = options.get("variant")
        if has_own_layout or not link_unchanged_weights(model, folder, staging):
            PreTrainedModel.save_pretrained(model, staging, **{k: options[k] for k in _SAVE_OPTIONS if k in options})
        written = records(staging)
        if not options.get("overwrite"):
            require_nothing_lost(folder, model.history, index, written)
        card, described = model.history.card or ("", None)
        card = card if described == weights else card_of(model, name)
        if not (folder / CARD_FILE).exists():
            (staging / CARD_FILE).write_text(renamed(card, name), encoding="utf-8")
        elif "\nmodel-index:" in (kept := (folder / CARD_FILE).read_text("utf-8", "replace")) and renamed(
            kept, name
        ) != renamed(card, name):
            warn(f"{folder / CARD_FILE} is kept, but its scores may be of other weights. Delete it to get a new one.")
    model.history.records[folder.resolve()] = written
    if index:
        index.store.written.pop(folder.resolve() / INDEX_FOLDER, None)


def _write_parts(model: PreTrainedModel, folder: Path) -> Fingerprint | None:
    """Write what is not among the weights, and return the retriever's fingerprint."""
    for part in parts_of(model):
        require_consistent(part.config)
        part.config.dtype = part.dtype
        for name in part.processor.folders:
            part.processor.encoder(name).tokenizer.save_pretrained(folder / name)
    if (reader := reader_of(model)) is not None:
        reader.generation_config.save_pretrained(folder)
    if (retriever := retriever_of(model)) is None:
        return None
    fingerprint = Fingerprint(retriever)
    retriever.config.passage_tower_digest = fingerprint.values["weights"]
    return fingerprint


def _require_no_whole_model(part: PreTrainedModel, place: object, config: bytes | None) -> None:
    if setting(config, "model_type") == WHOLE:
        raise InputError(
            f"{place} holds a whole model, whose other part this {type(part).__name__} would remove. "
            "Choose another place, or give overwrite=True."
        )
