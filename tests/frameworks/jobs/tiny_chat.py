"""A tiny chat model, its tokenizer, and numbered conversations, for the tests of TRL's SFTTrainer."""

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import feedline as fl
from feedline.torch import TrainerMixin

WORDS = ["<pad>", "<end>", "user", "assistant", *map(str, range(60))]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
LENGTH = 32


class BatchKeepingTrainer(SFTTrainer):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.batches = []

    def compute_loss(self, model, inputs, *arguments, **options):
        self.batches.append(dict(inputs))
        return super().compute_loss(model, inputs, *arguments, **options)

    def seen(self):
        """The numbers of the conversations that reached the model. Each follows the word "user"."""
        rows = [row for batch in self.batches for row in batch["input_ids"].tolist()]
        return [int(WORDS[row[at + 1]]) for row in rows for at, token in enumerate(row) if WORDS[token] == "user"]


class ChatTrainer(TrainerMixin, BatchKeepingTrainer):
    pass


def make_tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE)


def make_model(kind="llama", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": len(WORDS)}
    if kind != "bloom":
        sizes |= {"intermediate_size": 32, "num_key_value_heads": 2}
    ids = {"bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, initializer_range=0.3, **sizes | ids | options))


def conversations(count):
    def turns(number):
        answer = " ".join(str((number * 7 + place) % 60) for place in range(1 + number % 9))
        return [{"role": "user", "content": str(number)}, {"role": "assistant", "content": answer}]

    return [{"messages": turns(number)} for number in range(count)]


def chats(count, **options):
    return fl.from_sequence(conversations(count)).map(fl.text.Chat(make_tokenizer(), **options))


def packed(count):
    return chats(count).measure(lambda row: len(row["tokens"])).pack(LENGTH, mode="best_fit")


def settings(folder, **options):
    """With plain descent, a wrong scale of the loss shows in the weights."""
    descent = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    basics = {"output_dir": str(folder), "use_cpu": True, "bf16": False, "num_train_epochs": 1}
    return basics | descent | quiet | options


def make_trainer(folder, data, *, model=None, extra=None, **options):
    config = SFTConfig(**settings(folder, **options))
    model = model or make_model()
    return ChatTrainer(model, config, train_dataset=data, processing_class=make_tokenizer(), **extra or {})


def loss_one_by_one(model, count):
    """The mean over the answers' tokens, with each conversation given to the model alone."""
    total = tokens = 0
    for row in chats(count):
        ids, labels = torch.tensor(row["tokens"]), torch.tensor(row["labels"][1:])
        total += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels, reduction="sum")
        tokens += (labels != -100).sum()
    return total / tokens


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()
