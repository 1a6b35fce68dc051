"""The files that are saved with a tokenizer, in a folder or on the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from feedline._optional import require
from feedline._retry import retry_on_hub
from feedline.errors import ConfigError, SourceError

_DEFINITION = "tokenizer.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NO_DEFINITION = "pass the tokenizer as an object instead, such as transformers.AutoTokenizer.from_pretrained({!r})"


class TokenizerFiles:
    """Finds tokenizer.json at once, and each file beside it when it is asked for."""

    def __init__(self, given: str | os.PathLike[str]) -> None:
        name = os.fspath(given)
        path, self._repository = Path(name).expanduser(), None
        if name and path.is_dir():
            if not (path := path / _DEFINITION).is_file():
                raise ConfigError(f"the folder {name} has no {_DEFINITION}; {_NO_DEFINITION.format(name)}")
        elif not path.is_file():
            if not isinstance(given, str) or not _HUB_NAME.fullmatch(name) or name.endswith(".json"):
                raise ConfigError(
                    f"the tokenizer {name!r} does not exist; give a local {_DEFINITION}, its folder, or a name on the "
                    'Hub such as "org/model"'
                )
            path, self._repository = _download_definition(name), name
        self.definition = path

    def read_text(self, name: str) -> str | None:
        """`None` if there is no such file."""
        path: Path | None = self.definition.parent / name
        if self._repository is not None:
            # The folder is named after its commit, so all files come from one, even if the branch moves.
            path = _download_optional(self._repository, name, self.definition.parent.name)
        return path.read_text("utf-8") if path is not None and path.is_file() else None

    def read_settings(self, name: str) -> dict[str, Any]:
        try:
            settings = json.loads(self.read_text(name) or "{}")
        except ValueError as error:
            raise ConfigError(f"{self.definition.parent / name} is not valid JSON ({error}); repair it") from error
        return settings if isinstance(settings, dict) else {}


def _download_definition(repository: str) -> Path:
    hub = require("huggingface_hub", f"The tokenizer {repository!r}, which is no local file,", extra="text")
    try:
        return Path(retry_on_hub(lambda: hub.hf_hub_download(repository, _DEFINITION)))
    except Exception as error:
        raise ConfigError(
            f"{repository!r} is no local file or folder, and its {_DEFINITION} could not be fetched from the Hub "
            f"({type(error).__name__}: {error}). Check the name, the connection and your access; if the model has no "
            f"such file, {_NO_DEFINITION.format(repository)}"
        ) from error


def _download_optional(repository: str, name: str, commit: str) -> Path | None:
    hub = require("huggingface_hub", "A tokenizer from the Hub", extra="text")
    if (cached := hub.try_to_load_from_cache(repository, name, revision=commit)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        return Path(retry_on_hub(lambda: hub.hf_hub_download(repository, name, revision=commit)))
    except Exception as error:
        answers = {getattr(getattr(one, "response", None), "status_code", None) for one in (error, error.__cause__)}
        if answers & {403, 404} or hub.constants.HF_HUB_OFFLINE:
            return None
        # To take a lost connection for a missing file could give the ranks different special tokens.
        raise SourceError(
            f"{name} of {repository!r} could not be fetched from the Hub ({type(error).__name__}: {error}); try again, "
            "or set HF_HUB_OFFLINE=1 to use only the files that are cached"
        ) from error
