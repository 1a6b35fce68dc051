"""Gets feedline data past the constructor of TRL's `SFTTrainer`, and says which of its options the data ignores."""

import warnings
from typing import Any

from feedline._optional import require
from feedline.dataset._dataset import Dataset
from feedline.errors import ConfigError
from feedline.loader._loader import Loader
from feedline.text._chat import Chat

# Options of `SFTConfig` that only TRL's own preparation reads, each with what takes its place.
_IGNORED = {
    "chat_template_path": "give that template to the tokenizer before you make fl.text.Chat",
    "dataset_text_field": "give fl.text.Tokenize a field=",
    "dataset_num_proc": "set dataloader_num_workers",
    "eos_token": "give fl.text.Tokenize an eos=",
    "packing_strategy": "give `pack` a mode= and an overlong=",
    "shuffle_dataset": "call `shuffle()` on the dataset",
    "train_sampling_strategy": "order the dataset itself, or give a fl.Loader group_by=",
}


def is_sft(trainer: Any) -> bool:
    return any(base.__name__ == "SFTTrainer" and base.__module__.startswith("trl.") for base in type(trainer).__mro__)


def is_set(args: Any, option: str) -> bool:
    """Whether the user changed an option from its default, which a dataclass keeps on the class."""
    return bool(getattr(args, option, None) != getattr(type(args), option, None))


def _find_chats(data: Loader | Dataset) -> list[Chat]:
    dataset = data.dataset if isinstance(data, Loader) else data
    return [fn for node in dataset._content.walk() if isinstance(fn := getattr(node, "fn", None), Chat)]


def make_stand_in(value: Any, *, conversational: bool) -> Any:
    """TRL takes only a Hugging Face dataset, whose first row tells it the kind of data. Other values stay."""
    if not isinstance(value, Loader | Dataset):
        return value
    row: dict[str, Any] = {"input_ids": [0], "labels": [0]}
    if conversational or _find_chats(value):
        # For conversations, TRL makes the end of a turn stop generation.
        row["messages"] = [{"role": "user", "content": ""}]
    stand_in = require("datasets", "SFTTrainer", extra="hf").Dataset.from_list([row])
    stand_in._feedline_data = value
    return stand_in


def get_original(value: Any) -> Any:
    return getattr(value, "_feedline_data", value)


def has_hf_data(values: list[Any]) -> bool:
    """Whether TRL is to prepare any of these arguments, or any dataset in a dict among them."""
    datasets = require("datasets", "SFTTrainer", extra="hf")
    inner = [one for value in values if isinstance(value, dict) for one in value.values()]
    return any(isinstance(value, datasets.Dataset | datasets.IterableDataset) for value in values + inner)


def check_options(trainer: Any, data: Loader | Dataset) -> None:
    ignored = {name: remedy for name, remedy in _IGNORED.items() if is_set(trainer.args, name)}
    if getattr(trainer, "_formatting_func", None) is not None:
        ignored["formatting_func"] = "apply it with `map`, before tokenising"
    for name, remedy in ignored.items():
        warnings.warn(f"SFTTrainer's {name} has no effect on feedline data; {remedy}", stacklevel=2)
    if trainer.args.assistant_only_loss and any(chat._train_on == "all" for chat in _find_chats(data)):
        raise ConfigError('assistant_only_loss=True contradicts fl.text.Chat(train_on="all"); leave out one of them')
