"""Writing a model's folder, and uploading it."""

import json
import logging
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import EvalResult
from torch import Tensor
from transformers import PreTrainedModel

from emdr2_hf.core.errors import InputError, warn
from emdr2_hf.core.validation import require_known
from emdr2_hf.index.store import IndexStore, require_index_folder
from emdr2_hf.modeling.parts import (
    STALE_INDEX,
    WHOLE,
    Fingerprint,
    current_calibration,
    parts_of,
    reader_of,
    require_consistent,
    require_index,
    retriever_of,
    saved_index,
)
from emdr2_hf.ranking.terms import keywords_in_use
from emdr2_hf.storage.digests import rounded_weights_digest, weights_digest
from emdr2_hf.storage.files import link, make_folder, read_json
from emdr2_hf.storage.folders import (
    CARD_FILE,
    CONFIG_FILE,
    INDEX_FOLDER,
    MODEL_INDEX_FILES,
    MODEL_MANIFEST,
    PENDING,
    SOURCES_FILE,
    SavedFolder,
    Version,
    current,
    model_files,
    saved_value,
    saved_variant,
    weight_files,
)
from emdr2_hf.storage.hub import Repository, model_card, renamed

_LAYOUT_OPTIONS = ("max_shard_size", "state_dict", "variant")
_PUSH_OPTIONS = ("private", "token", "commit_message", "commit_description", "revision", "create_pr", "replace_card")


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
        require_known("option", key, (*_LAYOUT_OPTIONS, *_PUSH_OPTIONS, "repo_id", "overwrite"))
    if not is_main_process:
        return None
    name = options.get("repo_id", folder.resolve().name)
    repository = None
    if push:
        repository = Repository(
            name, bool(with_index), **{key: options[key] for key in _PUSH_OPTIONS if key in options}
        )
        name = repository.name
    if model.config.model_type != WHOLE and not options.get("overwrite"):
        _require_no_whole_model(model, folder, SavedFolder(folder).config())
        _require_no_whole_model(model, name, repository.read(CONFIG_FILE) if repository else None)

    _write(model, folder, name, options, with_index)
    if repository is None:
        return None
    if getattr(model, "index", None) and not with_index:
        reminder = "The passages and their index were not uploaded; with_index=True uploads them."
        logging.getLogger(__name__).warning(reminder)
    return upload_model(model, repository, folder, bool(with_index))


def push_model(model: PreTrainedModel, repo_id: str, options: dict[str, Any], with_index: bool = False) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return str(save_model(model, Path(folder), True, True, options | {"repo_id": repo_id}, with_index))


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


def card_of(model: PreTrainedModel, name: str, sections: str = "", results: list[EvalResult] | None = None) -> str:
    configs = [part.config for part in parts_of(model)]
    bases = [base for config in configs for base in config.base_models or ()]
    bases += [config.reranker_base["name"] for config in configs if getattr(config, "reranker_base", None)]
    projects = [getattr(config, "converted_from", None) for config in configs]
    return model_card(type(model).__name__, name, bases, projects, sections, results)


def require_room_for_index(folder: Path) -> None:
    make_folder(folder)
    if (folder / INDEX_FOLDER).is_file():
        raise InputError(f"{folder / INDEX_FOLDER} is not an index, and saving the model there would replace it.")
    require_index_folder(current(folder) / INDEX_FOLDER)


def before_building_in(model: PreTrainedModel, path: Path) -> None:
    """`path` may be a saved model's index, which is then about to be replaced without the rest of that model."""
    folder = SavedFolder(path.parent)
    if path.name != INDEX_FOLDER or saved_value(folder.config(), "model_type") != WHOLE:
        return
    folder.finish_pending(_replaced_files(model, folder, None))
    folder.require_unchanged(_expected_version(model, folder))
    saved = (saved_value(folder.config(), "retriever") or {}).get("passage_tower_digest")
    if saved and "weights" in Fingerprint(model.retriever).differences({"weights": saved}):
        warn(
            f"The model in {folder.path} has other weights, and will not open until this one is saved there. "
            "To replace both at once, build in memory or in another folder, and then save."
        )


def _write(model: PreTrainedModel, path: Path, name: str, options: dict[str, Any], with_index: bool | None) -> None:
    folder = SavedFolder(path)
    layout = {key: options[key] for key in _LAYOUT_OPTIONS if options.get(key) is not None}
    expected = None if options.get("overwrite") else _expected_version(model, folder)
    with folder.commit(_replaced_files(model, folder, layout.get("variant")), expected) as draft:
        _write_tokenizers_and_generation_config(model, draft.path)
        _warn_of_useless_threshold(model)
        retriever = retriever_of(model)
        if retriever is not None:
            fingerprint = Fingerprint(retriever)
            retriever.config.passage_tower_digest = fingerprint.values["weights"]
            if retriever is not model:
                _write_index(model, fingerprint, path, draft.path, with_index)
        _write_weights_and_config(model, path, draft.path, layout)
        _write_card(model, name, path, draft.path)

    # Weights in a layout of the caller's are not the ones that a later save would write, so it must not link them.
    model.history.versions[path.resolve()] = replace(draft.version, stamps={}) if layout else draft.version
    if getattr(model, "index", None):
        model.index.store.saved_alone.pop(path.resolve() / INDEX_FOLDER, None)


def _expected_version(model: PreTrainedModel, folder: SavedFolder) -> Version | None:
    """The folder as this model, or its index, has last seen it."""
    version = model.history.versions.get(folder.path.resolve())
    if version is None or not getattr(model, "index", None):
        return version
    return version.including(model.index.store.saved_alone.get(folder.path.resolve() / INDEX_FOLDER))


def _replaced_files(model: PreTrainedModel, folder: SavedFolder, variant: str | None) -> list[str]:
    """Patterns for the files of the folder's last save."""
    patterns = model_files(None, variant, saved_variant(folder.config()))
    if model.config.model_type != WHOLE:
        return patterns
    require_room_for_index(folder.path)
    return [*patterns, *MODEL_INDEX_FILES, f"{INDEX_FOLDER}/{SOURCES_FILE}", f"{INDEX_FOLDER}/{PENDING}"]


def _write_tokenizers_and_generation_config(model: PreTrainedModel, draft: Path) -> None:
    for part in parts_of(model):
        require_consistent(part.config)
        part.config.dtype = part.dtype
        for name in part.processor.folders:
            part.processor.encoder(name).tokenizer.save_pretrained(draft / name)
    reader = reader_of(model)
    if reader is not None:
        reader.generation_config.save_pretrained(draft)


def _warn_of_useless_threshold(model: PreTrainedModel) -> None:
    has_a_confidence = current_calibration(model) or getattr(model.config, "choice", None)
    if getattr(model.config, "min_confidence", None) and not has_a_confidence:
        warn("This model has a min_confidence but no calibration. It answers once you calibrate it or set that to 0.")


def _write_index(
    model: PreTrainedModel, fingerprint: Fingerprint, folder: Path, draft: Path, with_index: bool | None
) -> None:
    store = _index_to_save(model, folder, with_index)
    if store is None:
        if (folder / MODEL_MANIFEST).exists():
            warn(f"This model is saved without an index, so the one in {folder} goes.")
        return
    store.corpus.with_keywords(keywords_in_use(model.retriever.config))
    if fingerprint.differences(store.manifest.encoder):
        store.save(draft / INDEX_FOLDER, store.files_in(folder), stale_for=fingerprint.values)
        warn(f"{STALE_INDEX} The saved index is marked as stale.")
    else:
        store.save(draft / INDEX_FOLDER, store.files_in(folder), encoder=fingerprint.values, stale_for=None)


def _index_to_save(model: PreTrainedModel, folder: Path, with_index: bool | None) -> IndexStore | None:
    if with_index or model.index:
        store = require_index(model)
        # An index that was just built into the folder is in place already, and is not that of an earlier save.
        return store if with_index is not False or store.is_saved_alone_in(folder / INDEX_FOLDER) else None
    if with_index is None and model.history.index_left_in == folder.resolve():
        return saved_index(folder)  # nobody asked to drop it
    return None


def _write_weights_and_config(model: PreTrainedModel, folder: Path, draft: Path, layout: dict[str, Any]) -> None:
    weights = _weights_to_save(model)
    model.config.weights_digest = weights_digest(model)
    model.config.weights_variant = layout.get("variant")
    unchanged = {} if layout else _unchanged_weight_files(model, folder)
    if not unchanged:
        PreTrainedModel.save_pretrained(model, draft, **({"state_dict": weights} | layout))
        return
    for name, path in unchanged.items():
        link(path, draft / name)
    model.config.save_pretrained(draft)


def _weights_to_save(model: PreTrainedModel) -> dict[str, Tensor] | None:
    """All but the reader's, if those are still the ones that it names. None stands for all."""
    reader = reader_of(model)
    if reader is None or not reader.config.reader_by_name:
        return None
    if reader.config.base_digest != rounded_weights_digest(reader.seq2seq):
        warn("The reader's weights are not those of a repository that it could name, so they are saved with it.")
        reader.config.reader_by_name = False
        return None
    prefix = "seq2seq." if reader is model else "reader.seq2seq."
    others = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(prefix)}
    return others | {f"{prefix}absent": torch.zeros(1, dtype=reader.dtype)}


def _unchanged_weight_files(model: PreTrainedModel, folder: Path) -> dict[str, Path]:
    """The folder's own, if they are still the model's. Its config has their digest."""
    version = model.history.versions.get(folder.resolve())
    if version is None:
        return {}
    saved = json.loads(version.records.get(folder.resolve() / CONFIG_FILE, "{}"))
    now = json.loads(model.config.to_json_string())
    if saved | {"calibration": None} != now | {"calibration": None}:
        return {}
    intact = version.intact_files(folder, weight_files())
    return intact if len(intact) == len(version.files(weight_files())) else {}


def _write_card(model: PreTrainedModel, name: str, folder: Path, draft: Path) -> None:
    """A card that the folder has is kept."""
    earlier, described = model.history.card or ("", None)
    card = renamed(earlier if described == model.config.weights_digest else card_of(model, name), name)
    if not (folder / CARD_FILE).exists():
        (draft / CARD_FILE).write_text(card, encoding="utf-8")
        return
    kept = (folder / CARD_FILE).read_text("utf-8", "replace")
    if "\nmodel-index:" in kept and renamed(kept, name) != card:
        warn(f"{folder / CARD_FILE} is kept, but its scores may be of other weights. Delete it to get a new one.")


def _against_index(theirs: dict[str, Any], model: PreTrainedModel, repository: str) -> str | None:
    """Why the index that a repository has, given by its manifest, cannot stay beside this model."""
    encoders = [theirs.get("encoder"), theirs.get("stale_for")]
    if model.config.model_type != WHOLE or Fingerprint(model.retriever).values not in encoders:
        return "did not fit the new weights"
    ours = {}
    left_in = model.history.index_left_in
    if model.index:
        ours = vars(model.index.store.manifest)
    elif left_in and model.name_or_path == repository:
        ours = theirs
    elif left_in and current(left_in, MODEL_MANIFEST).exists():
        ours = read_json(current(left_in, MODEL_MANIFEST))
    same = all(ours.get(name) == theirs.get(name) for name in ("corpus", "columns"))
    return None if same else "held other passages than this model does"


def _require_no_whole_model(part: PreTrainedModel, place: object, config: bytes | None) -> None:
    if saved_value(config, "model_type") == WHOLE:
        raise InputError(
            f"{place} holds a whole model, whose other part this {type(part).__name__} would remove. "
            "Choose another place, or give overwrite=True."
        )
