"""Opens whatever is given as a tokenizer, and finds its special tokens and chat templates."""

import copy
import dataclasses
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from feedline._optional import require
from feedline.errors import ConfigError
from feedline.text._encoders import (
    Encoder,
    TiktokenEncoder,
    Tokenizers0Encoder,
    Tokenizers1Encoder,
    TransformersEncoder,
)
from feedline.text._files import TokenizerFiles

_DROPOUT = re.compile(r'"dropout":\s*(0\.0*[1-9]|1\.0)')
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclasses.dataclass
class OpenTokenizer:
    """It stays in the trainer. Only the encoder goes to the workers."""

    encoder: Encoder
    # Under the names that tokenizer_config.json uses.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    files: TokenizerFiles | None = None

    def list_named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, as text."""
        named = dict(self.settings)
        if isinstance(extra := named.get("extra_special_tokens"), Mapping):
            named |= extra
        texts = {name: one.get("content") if isinstance(one, Mapping) else one for name, one in named.items()}
        return {name: text for name, text in texts.items() if name.endswith("_token") and isinstance(text, str)}

    def find_own_id(self, role: str) -> int:
        """The id of the tokenizer's "bos" or "eos" token."""
        token = self.list_named_tokens().get(f"{role}_token")
        found = None if token is None else self.encoder.find_id(token)
        if token is None and self.files is not None:
            found = self.files.read_settings("config.json").get(f"{role}_token_id")
        if token is None and found is None:
            found = self._find_frame(role)
        if type(found) is not int:
            raise ConfigError(
                f"{role}=True asks for the tokenizer's own {role.upper()} token, but "
                + ("it names none" if token is None else f"{token!r} is not in its vocabulary")
                + f"; give the id, as in {role}=2, or a folder whose tokenizer_config.json has {role}_token"
            )
        return found

    def find_templates(self) -> dict[str, str]:
        """The chat templates by name. Files take precedence over the settings, as in Transformers."""
        if self.files is not None and (default := self.files.read_text("chat_template.jinja")) is not None:
            tool_use = self.files.read_text("additional_chat_templates/tool_use.jinja")
            return {"default": default} | ({"tool_use": tool_use} if tool_use else {})
        found = self.settings.get("chat_template") or {}
        if isinstance(found, list):
            return {one["name"]: one["template"] for one in found}
        return {"default": found} if isinstance(found, str) else dict(found)

    def _find_frame(self, role: str) -> int | None:
        """The one token that the tokenizer would put before or after every text."""
        plain, framed = list(self.encoder.encode(["a"])[0]), self.encoder.encode_framed("a")
        for start in range(len(framed) if plain else 0):
            if framed[start : start + len(plain)] == plain:
                added = framed[:start] if role == "bos" else framed[start + len(plain) :]
                return added[0] if len(added) == 1 else None
        return None


def open_tokenizer(given: Any) -> OpenTokenizer:
    if isinstance(given, str | os.PathLike):
        return _open_files(TokenizerFiles(given))
    libraries = {kind.__module__.partition(".")[0] for kind in type(given).__mro__}
    if "transformers" in libraries and hasattr(given, "convert_tokens_to_ids"):
        return _open_transformers(given)
    if "tiktoken" in libraries and hasattr(given, "encode_ordinary"):
        named = {"eos_token": "<|endoftext|>"} if "<|endoftext|>" in given.special_tokens_set else {}
        return OpenTokenizer(TiktokenEncoder(given), named)
    if "tokenizers" in libraries and (hasattr(given, "encode_batch") or hasattr(given, "compile")):
        return OpenTokenizer(_wrap_tokenizers(given, getattr(given, "encode_special_tokens", False)))
    raise ConfigError(
        f"tokenizer={given!r:.60} must be a tokenizer.json, its folder, a name on the Hub, or a tokenizer of "
        "tokenizers, transformers or tiktoken; of a processor, pass its `.tokenizer`"
    )


def _wrap_tokenizers(tokenizer: Any, split_special: bool) -> Encoder:
    if not hasattr(tokenizer, "to_str"):
        return Tokenizers1Encoder(tokenizer, split_special)
    try:
        definition = tokenizer.to_str()
    except Exception as error:
        raise ConfigError(f"the tokenizer cannot be copied ({error}); call it in a function given to `map`") from error
    if _DROPOUT.search(definition):
        raise ConfigError("the tokenizer has BPE dropout, whose draws cannot be seeded or resumed; set it to None")
    if hasattr(tokenizer, "compile"):
        return Tokenizers1Encoder(tokenizer.compile(), split_special)
    return Tokenizers0Encoder(definition, split_special)


def _open_transformers(tokenizer: Any) -> OpenTokenizer:
    settings = dict(tokenizer.special_tokens_map)
    settings |= {name: getattr(tokenizer, name, None) for name in ("chat_template", "sanitize_control_tokens")}
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return OpenTokenizer(TransformersEncoder(copy.deepcopy(tokenizer)), settings)
    return OpenTokenizer(_wrap_tokenizers(backend, bool(getattr(tokenizer, "split_special_tokens", False))), settings)


def _open_files(files: TokenizerFiles) -> OpenTokenizer:
    library = require("tokenizers", "A tokenizer.json", extra="text")
    settings = files.read_settings("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # Transformers reads the older file only then
        settings |= files.read_settings("special_tokens_map.json")
    elif not settings.keys() >= {"bos_token", "eos_token"}:
        settings = files.read_settings("special_tokens_map.json") | settings
    try:
        tokenizer = library.Tokenizer.from_file(str(files.definition))
        # Some models list added tokens in their settings alone. Those that are known already keep their ids.
        added = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
        known = {one["content"] for one in json.loads(files.definition.read_bytes()).get("added_tokens", ())}
        if missing := [one for _, one in added if one["content"] not in known]:
            flags = [{name: one[name] for name in _TOKEN_FLAGS if name in one} for one in missing]
            tokenizer.add_tokens(
                [library.AddedToken(one["content"], **own) for one, own in zip(missing, flags, strict=True)]
            )
        return OpenTokenizer(_wrap_tokenizers(tokenizer, bool(settings.get("split_special_tokens"))), settings, files)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(
            f"tokenizers {library.__version__} cannot read {files.definition} ({error}); give a tokenizer.json, or "
            "upgrade tokenizers if a later release wrote it"
        ) from error
