"""Finds a GGUF model on Hugging Face by the name that llama.cpp's -hf takes."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from ggml_npu.errors import NpuError

if TYPE_CHECKING:
    from huggingface_hub import HfApi

_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*(?P<tag>:[\w.-]+)?", re.ASCII)
_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
_USUAL_TAGS = ("Q4_K_M", "Q8_0")
_COMPANIONS = ("mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-")


def is_name(text: str) -> bool:
    """`owner/repo` or `owner/repo:TAG`. What looks like a mistyped path is not sent anywhere."""
    found = _NAME.fullmatch(text)
    if not found or Path(text).exists():
        return False
    return bool(found["tag"]) or not (text.endswith(".gguf") or Path(found["owner"]).is_dir())


def download(name: str) -> Path:
    """The model's first file, in Hugging Face's cache, which serves if the hub is out of reach."""
    import huggingface_hub as hub  # slow to import

    repository, _, tag = name.partition(":")
    api, folder, is_offline = _api(), _cache_folder(), False
    try:
        files = _choose(repository, api.list_repo_files(repository), tag)
    except NpuError:
        raise
    except Exception as error:  # which ones depends on the HTTP client that it uses
        files, is_offline = _cached(repository, tag), True
        if not files:
            raise _failure(name, error) from None
    paths = []
    for file in files:
        if not hub.try_to_load_from_cache(repository, file, cache_dir=folder):
            print(f"ggml-npu: downloading {file} from {repository}", file=sys.stderr)
        try:
            paths.append(
                api.hf_hub_download(repository, file, cache_dir=folder, local_files_only=is_offline)
            )
        except Exception as error:
            raise _failure(name, error) from None
    return Path(paths[0])


def _api() -> "HfApi":
    """llama.cpp's MODEL_ENDPOINT comes first. Like llama.cpp, we send it no stored token."""
    from huggingface_hub import HfApi

    if endpoint := os.environ.get("MODEL_ENDPOINT"):
        return HfApi(endpoint.rstrip("/"), token=os.environ.get("HF_TOKEN") or False)
    return HfApi()


def _cache_folder() -> str | None:
    """llama.cpp lays out LLAMA_CACHE as Hugging Face's own cache, which is the default of both."""
    return os.path.expanduser(os.environ.get("LLAMA_CACHE", "")) or None


def _choose(repository: str, files: Sequence[str], tag: str) -> list[str]:
    """The files of one model. A tag is a whole word of its name, so F16 is not BF16."""
    models = sorted(filter(_starts_a_model, files))
    if not models:
        raise NpuError(f"{repository} has no GGUF model. Such repositories often end in -GGUF.")
    matches = [
        file
        for word in ([tag] if tag else _USUAL_TAGS)
        for file in models
        if re.search(rf"(^|[-./]){re.escape(word)}[-.]", file, re.IGNORECASE)
    ]
    if tag and not matches:
        raise NpuError(f"{repository} has no {tag} model. Choose from {', '.join(models)}.")
    first = (matches or models)[0]
    if not (part := _PART.search(first)):
        return [first]
    stem, count = first[: part.start()], part[2]
    return [f"{stem}-{index + 1:05}-of-{count}.gguf" for index in range(int(count))]


def _starts_a_model(file: str) -> bool:
    name, part = PurePosixPath(file).name, _PART.search(file)
    is_companion = any(word in name for word in _COMPANIONS)
    return (
        name.endswith(".gguf")
        and not is_companion
        and (not part or 1 == int(part[1]) <= int(part[2]))
    )


def _cached(repository: str, tag: str) -> list[str]:
    import huggingface_hub as hub

    try:
        files = [
            file.file_path.relative_to(revision.snapshot_path).as_posix()
            for each in hub.scan_cache_dir(_cache_folder()).repos
            for revision in each.revisions
            for file in revision.files
            if each.repo_id == repository and "main" in revision.refs
        ]
        chosen = _choose(repository, files, tag)
    except (hub.errors.CacheNotFound, NpuError):
        return []
    return chosen if set(chosen) <= set(files) else []


def _failure(name: str, error: Exception) -> NpuError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return NpuError(f'{name} is gated. Accept its terms on the hub, and run "hf auth login".')
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return NpuError(
            f"{name} is neither a file nor a repository on Hugging Face. Check the name, or run "
            '"hf auth login" if it is private.'
        )
    cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return NpuError(f"cannot download {name}: {cause}. Try again, or give a GGUF file's path.")
