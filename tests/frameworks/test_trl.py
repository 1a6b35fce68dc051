"""TRL's own SFTTrainer, on a tiny model that is built here."""

import importlib
import importlib.util
import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import feedline as fl
from tests.frameworks.headers import environment_of
from tests.frameworks.launch import EXAMPLES, JOBS, joined, reports, run, torchrun

pytestmark = [pytest.mark.heavy, pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="needs trl")]
APART = "documents in a row may see each other"
RUNS = ["packed", "unpacked", "loader", "stream"]


@pytest.fixture(scope="module")
def tiny():
    return importlib.import_module("tests.frameworks.jobs.tiny_chat")


@pytest.fixture(scope="module")
def descended(tiny):
    """The loss of 12 conversations taken one by one, and the weights after one step on it."""
    model = tiny.make_model()
    (loss := tiny.loss_one_by_one(model, 12)).backward()
    for weight in model.parameters():
        weight.data -= 0.1 * weight.grad
    return loss.item(), tiny.weights(model)


def assert_descends(tiny, trainer, descended):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{APART}")
        result = trainer.train()
    assert result.global_step == 1 and result.training_loss == pytest.approx(descended[0], abs=1e-5)
    assert tiny.weights(trainer.model) == pytest.approx(descended[1], abs=1e-5)


def loader(data, size=12, **options):
    return fl.Loader(data, size, workers=0, **options)


def in_trls_form(tiny):
    rows = list(tiny.chats(12))
    both = {name: np.concatenate([row[name] for row in rows]) for name in ("tokens", "labels")}
    return fl.from_sequence([both | {"seq_lengths": [len(row["tokens"]) for row in rows]}])


def with_mask(tiny, name):
    return tiny.chats(12).map(lambda row: {"input_ids": row["tokens"].tolist(), name: row["labels"] != -100})


def seq2seq(tiny):
    from transformers import DataCollatorForSeq2Seq

    return {"extra": {"data_collator": DataCollatorForSeq2Seq(tiny.make_tokenizer())}}


FORMS = {
    "packed": lambda tiny: (tiny.packed(12), {}),
    "packed, in TRL's words": lambda tiny: (tiny.packed(12), {"packing": True, "assistant_only_loss": True}),
    "packed, padding-free": lambda tiny: (tiny.packed(12), {"padding_free": True, "pad_to_multiple_of": 8}),
    "packed, varlen collator": lambda tiny: (tiny.packed(12), {"extra": {"data_collator": fl.varlen_collate()}}),
    "packed, on a worker": lambda tiny: (tiny.packed(12), {"dataloader_num_workers": 1}),
    "packed, accumulated": lambda tiny: (
        tiny.packed(12),
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    ),
    "packed, old boilerplate": lambda tiny: (
        tiny.packed(12),
        {"remove_unused_columns": False, "dataset_kwargs": {"skip_prepare_dataset": True}},
    ),
    "packed by TRL": lambda tiny: (in_trls_form(tiny), {}),
    "unpacked": lambda tiny: (tiny.chats(12), {}),
    "unpacked, own collator": lambda tiny: (tiny.chats(12), seq2seq(tiny)),
    "assistant_masks": lambda tiny: (with_mask(tiny, "assistant_masks"), {"assistant_only_loss": True}),
    "completion_mask": lambda tiny: (with_mask(tiny, "completion_mask"), {}),
    "stacking loader": lambda tiny: (loader(tiny.packed(12), output="torch"), {}),
    "varlen loader": lambda tiny: (loader(tiny.packed(12), collate=fl.varlen_collate()), {}),
    "varlen loader, mask": lambda tiny: (loader(with_mask(tiny, "completion_mask"), collate=fl.varlen_collate()), {}),
    "listing loader": lambda tiny: (loader(tiny.chats(12), collate=list), {}),
    "padding loader": lambda tiny: (loader(tiny.chats(12), collate=fl.pad_collate()), {}),
    "left-padding loader": lambda tiny: (loader(tiny.chats(12), collate=fl.pad_collate(side="left", mask="real")), {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_step_equals_one_on_the_documents_taken_one_by_one(tiny, descended, tmp_path, form):
    data, options = FORMS[form](tiny)
    trainer = tiny.make_trainer(tmp_path, data, **{"per_device_train_batch_size": 16} | options)
    assert_descends(tiny, trainer, descended)
    assert trainer.train_dataset is data and trainer.args.assistant_only_loss == ("assistant_only_loss" in options)


def test_padding_free_rows_reach_the_model_as_one_row_with_their_boundaries(tiny, tmp_path):
    trainer = tiny.make_trainer(tmp_path, tiny.packed(12), padding_free=True)
    trainer.train()
    [batch] = trainer.batches
    assert batch["input_ids"].shape == (1, sum(len(row["tokens"]) for row in tiny.chats(12)))
    assert (batch["position_ids"] == 0).sum() == 12 and "attention_mask" not in batch


def test_evaluation_takes_dicts_and_arguments_of_either_library(tiny, descended, tmp_path):
    import datasets

    theirs = datasets.Dataset.from_list(list(tiny.chats(12))).rename_column("tokens", "input_ids")
    sets = {"packed": tiny.packed(12), "loader": loader(tiny.packed(12), collate=fl.varlen_collate()), "hf": theirs}
    trainer = tiny.make_trainer(tmp_path, tiny.chats(2), extra={"eval_dataset": sets}, per_device_eval_batch_size=16)
    for metrics in (trainer.evaluate(), trainer.evaluate(sets)):
        assert [metrics[f"eval_{name}_loss"] for name in sets] == pytest.approx([descended[0]] * 3, abs=1e-5)
        assert [metrics[f"eval_{name}_entropy"] for name in sets] == pytest.approx([metrics["eval_hf_entropy"]] * 3)
    assert trainer.evaluate(tiny.chats(12))["eval_loss"] == pytest.approx(descended[0], abs=1e-5)
    assert len(trainer.predict(tiny.chats(5)).predictions) == 5


def test_a_hugging_face_dataset_is_prepared_by_trl(tiny, tmp_path):
    import datasets

    data = datasets.Dataset.from_list(tiny.conversations(12))
    extra = {"eval_dataset": tiny.packed(12)}
    trainer = tiny.make_trainer(tmp_path, data, extra=extra, packing=True, max_length=tiny.LENGTH)
    trainer.train()
    assert "seq_lengths" in trainer.train_dataset.column_names and sorted(trainer.seen()) == list(range(12))
    assert trainer.evaluate()["eval_loss"] > 0


def test_the_end_of_a_turn_stops_generation_as_with_trls_own_data(tiny, tmp_path):
    model = tiny.make_model(eos_token_id=5)
    tiny.make_trainer(tmp_path, tiny.packed(12), model=model)
    assert model.generation_config.eos_token_id == [5, tiny.WORDS.index("<end>")]


@pytest.mark.parametrize(("mode", "kept"), [("keep_start", slice(6)), ("keep_end", slice(-6, None))])
def test_max_length_cuts_unpacked_rows_and_says_so(tiny, tmp_path, mode, kept):
    trainer = tiny.make_trainer(tmp_path, tiny.chats(3), max_length=6, truncation_mode=mode)
    with pytest.warns(UserWarning, match="cut to max_length=6"):
        trainer.train()
    assert trainer.batches[0]["input_ids"].tolist() == [row["tokens"][kept].tolist() for row in tiny.chats(3)]


WARNED = {
    "max_length=8 does not cut": lambda tiny: {"max_length": 8},
    "shuffle_dataset has no effect": lambda tiny: {"shuffle_dataset": True},
    "packing_strategy has no effect": lambda tiny: {"packing_strategy": "wrapped"},
    "formatting_func has no effect": lambda tiny: {"extra": {"formatting_func": str}},
    "BloomForCausalLM let one document change the next": lambda tiny: {"model": tiny.make_model("bloom")},
    "the model gets no `position_ids`": lambda tiny: {"extra": {"data_collator": without_boundaries(tiny)}},
}


def without_boundaries(tiny):
    collate = seq2seq(tiny)["extra"]["data_collator"]
    return lambda rows: collate([{name: row[name] for name in ("input_ids", "labels")} for row in rows])


@pytest.mark.parametrize("message", WARNED)
def test_what_packed_rows_would_lose_or_ignore_gets_a_warning(tiny, tmp_path, message):
    with pytest.warns(UserWarning, match=message):
        tiny.make_trainer(tmp_path, tiny.packed(12), **WARNED[message](tiny)).train()


@pytest.mark.parametrize("as_loader", [False, True])
def test_a_convolution_learns_of_the_boundaries_and_so_refuses_to_run_without_its_kernel(tiny, tmp_path, as_loader):
    data = loader(tiny.packed(12), collate=fl.varlen_collate()) if as_loader else tiny.packed(12)
    trainer = tiny.make_trainer(tmp_path, data, model=tiny.make_model("lfm2", layer_types=["conv", "full_attention"]))
    with pytest.warns(UserWarning, match=APART), pytest.raises(ValueError, match="keep packed sequences apart"):
        trainer.train()
    assert trainer.batches[0]["seq_idx"].unique_consecutive(dim=1).tolist() == [list(range(12))]


def without_labels(tiny):
    return tiny.chats(4).map(lambda row: {"tokens": row["tokens"]})


REFUSED = {
    "does not tokenise.*messages.*fl.text.Chat": lambda tiny: (fl.from_sequence(tiny.conversations(4)), {}),
    "does not tokenise.*text": lambda tiny: (loader(fl.from_sequence([{"text": "1 2"}] * 4)), {}),
    "packing=True does not pack": lambda tiny: (tiny.chats(4), {"packing": True}),
    "assistant_only_loss=True contradicts": lambda tiny: (tiny.chats(4, train_on="all"), {"assistant_only_loss": True}),
    "assistant_only_loss=True needs": lambda tiny: (without_labels(tiny), {"assistant_only_loss": True}),
    "completion_only_loss=True needs": lambda tiny: (without_labels(tiny), {"completion_only_loss": True}),
    "shifts the labels itself": lambda tiny: (loader(tiny.chats(4), collate=fl.varlen_collate(shift=True)), {}),
    "cannot tell padding": lambda tiny: (loader(without_labels(tiny), collate=fl.pad_collate()), {}),
    "the collator gives.*tokens": lambda tiny: (loader(tiny.chats(4), collate=lambda rows: rows[0]), {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_data_that_would_train_wrongly_is_refused(tiny, tmp_path, message):
    data, options = REFUSED[message](tiny)
    with pytest.raises(fl.ConfigError, match=message):
        tiny.make_trainer(tmp_path, data, **options).train()


def test_endless_data_is_evaluated_only_for_a_number_of_steps(tiny, tmp_path):
    trainer, endless = tiny.make_trainer(tmp_path, tiny.chats(4)), tiny.chats(4).repeat()
    with pytest.raises(fl.ConfigError, match="steps_per_epoch="):
        trainer.evaluate(endless)
    trainer.evaluate(loader(endless, 3, steps_per_epoch=2, collate=list))
    assert trainer.seen() == [0, 1, 2, 3, 0, 1]


def test_the_mixin_is_refused_where_sft_trainer_would_hide_it():
    from trl import SFTTrainer

    from feedline.torch import TrainerMixin

    with pytest.raises(fl.ConfigError, match=r"class Late\(TrainerMixin, SFTTrainer\)"):

        class Late(SFTTrainer, TrainerMixin):
            pass


def plain_trainer(tiny, folder, data, collator=None, model=None, methods=None, **options):
    from transformers import Trainer, TrainingArguments

    from feedline.torch import TrainerMixin

    arguments = TrainingArguments(**tiny.settings(folder, per_device_train_batch_size=len(tiny.packed(12)), **options))
    return type("Plain", (TrainerMixin, Trainer), methods or {})(model or tiny.make_model(), arguments, collator, data)


def renamed(tiny, mask):
    return tiny.packed(12).map(lambda row: row | {"position_ids": row["positions"], "attention_mask": mask(row)})


PLAIN = {
    "dataset": lambda tiny: (tiny.packed(12), {}),
    "loader": lambda tiny: (loader(tiny.packed(12)), {}),
    "varlen collator": lambda tiny: (tiny.packed(12), {"collator": fl.varlen_collate()}),
    "collator with a mask": lambda tiny: (tiny.packed(12), {"collator": seq2seq(tiny)["extra"]["data_collator"]}),
    "cache": lambda tiny: (loader(tiny.packed(12), collate=fl.varlen_collate()), {"use_cache": True}),
    "mask": lambda tiny: (renamed(tiny, lambda row: row["segment_ids"] > 0), {}),
}


@pytest.mark.parametrize("form", PLAIN)
def test_the_plain_trainer_keeps_documents_apart_too(tiny, descended, tmp_path, form):
    data, options = PLAIN[form](tiny)
    assert_descends(tiny, plain_trainer(tiny, tmp_path, data, **options), descended)


def two_fields(rows):
    return {"input_ids": np.stack([row["tokens"] for row in rows]), "labels": np.stack([row["labels"] for row in rows])}


def copying(tiny):
    from transformers import DataCollatorForLanguageModeling

    return DataCollatorForLanguageModeling(tiny.make_tokenizer(), mlm=False)


def with_prompt(tiny):
    """Like PEFT's prompt tuning, it puts tokens in front and takes no positions."""
    import torch

    def prepend(model, arguments, inputs):
        fill = {"input_ids": 5, "labels": -100}
        return (), {
            name: torch.nn.functional.pad(inputs[name], (8, 0), value=fill[name]) for name in fill.keys() & inputs
        }

    model = tiny.make_model()
    model.register_forward_pre_hook(prepend, with_kwargs=True)
    return model


def masked_loss(self, model, inputs, **options):
    return model(inputs["input_ids"], attention_mask=inputs["attention_mask"], labels=inputs["labels"]).loss


PLAIN_WARNED = {
    "predict the next one's first token": lambda tiny: (tiny.packed(12), {"collator": copying(tiny)}),
    "LlamaForCausalLM let one document": lambda tiny: (tiny.packed(12), {"model": with_prompt(tiny)}),
    "beside an `attention_mask`": lambda tiny: (
        renamed(tiny, lambda row: row["segment_ids"] > 0),
        {"methods": {"compute_loss": masked_loss}},
    ),
    "let one document change the next": lambda tiny: (tiny.packed(12), {"model": tiny.make_model("bloom")}),
    "leave the mask out": lambda tiny: (renamed(tiny, lambda row: np.arange(tiny.LENGTH) != 1), {}),
    "the collator gives no `position_ids`": lambda tiny: (loader(tiny.packed(12), collate=two_fields), {}),
    "rename the first to `position_ids`": lambda tiny: (
        tiny.packed(12).map(lambda row: {"input_ids" if name == "tokens" else name: row[name] for name in row}),
        {"remove_unused_columns": False},
    ),
}


@pytest.mark.parametrize("message", PLAIN_WARNED)
def test_the_plain_trainer_warns_where_it_cannot(tiny, tmp_path, message):
    data, options = PLAIN_WARNED[message](tiny)
    with pytest.warns(UserWarning, match=f"{APART}.*{message}"):
        plain_trainer(tiny, tmp_path, data, **options).train()


@pytest.mark.parametrize("as_loader", [False, True])
def test_a_loss_of_ones_own_is_told_of_the_positions_that_it_would_not_pass_on(tiny, tmp_path, as_loader):
    data = tiny.packed(12).map(lambda row: row | {"attention_mask": row["segment_ids"] > 0})
    trainer = plain_trainer(tiny, tmp_path, loader(data) if as_loader else data, methods={"compute_loss": masked_loss})
    with pytest.warns(UserWarning, match="rename `positions` to `position_ids`"):
        trainer.train()


def test_the_trial_of_a_model_that_always_draws_takes_no_random_numbers(tiny, tmp_path):
    import torch

    model, draws = tiny.make_model(), []

    def add_noise(module, arguments, embedded):
        draws.append(torch.rand(()).item())
        return embedded + draws[-1]

    model.get_input_embeddings().register_forward_hook(add_noise)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{APART}")
        plain_trainer(tiny, tmp_path, tiny.packed(12), model=model).train()
    assert draws == [draws[0]] * 3


def test_a_rank_without_rows_runs_the_model_as_often_as_the_others(tiny, tmp_path):
    """A sharded model would hang otherwise."""
    calls = []
    for rank in range(2):
        trainer = tiny.make_trainer(tmp_path, tiny.chats(2))
        trainer.model.get_input_embeddings().register_forward_hook(lambda *_, rank=rank: calls.append(rank))
        trainer.evaluate(loader(tiny.packed(2), 1, collate=list, mesh=fl.Mesh({"dp": 2}, rank=rank)))
    assert calls == [0] * 3 + [1] * 3


def test_filler_that_joined_rows_hide_gets_a_warning(tiny, tmp_path):
    with pytest.warns(UserWarning, match='copies.*tail="keep"'):
        plain_trainer(tiny, tmp_path, None, fl.varlen_collate()).evaluate(tiny.chats(3))
    padded = loader(tiny.chats(3), collate=fl.varlen_collate(), tail="pad", with_info=True)
    with pytest.warns(UserWarning, match='copies.*tail="keep"'):
        tiny.make_trainer(tmp_path, padded).train()


def test_context_parallelism_is_refused_for_packed_rows(tiny, tmp_path, monkeypatch):
    from accelerate import ParallelismConfig

    trainer = tiny.make_trainer(tmp_path, tiny.packed(12))
    monkeypatch.setattr(trainer.accelerator.state, "parallelism_config", ParallelismConfig(cp_size=2))
    with pytest.raises(fl.ConfigError, match="context parallelism drops the mask"):
        trainer.evaluate(loader(tiny.packed(12)))


def test_the_example_learns_and_saves_the_loader(tiny, tmp_path):
    model = tiny.make_model()
    model.save_pretrained(tmp_path / "model")
    tiny.make_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "chats.jsonl").write_text((json.dumps(tiny.conversations(1)[0]) + "\n") * 100)
    with environment_of(script := EXAMPLES / "trl_chat.py", tmp_path / "venv"):
        output = run(script, tmp_path / "model", tmp_path / "chats.jsonl", tmp_path / "out", "--length=32")
    assert float(re.search(r"step 20: validation loss (\S+)", output)[1]) < tiny.loss_one_by_one(model, 1) - 0.001
    assert (tmp_path / "out" / "checkpoint-10" / "feedline_state.json").exists()


@pytest.fixture(scope="module")
def runs(tiny, tmp_path_factory):
    """The reports of an unbroken job of two processes, and of this process going on from its third step."""
    job, folder = importlib.import_module("tests.frameworks.jobs.trl_fit"), tmp_path_factory.mktemp("trl")
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in tiny.conversations(60)))
    torchrun(2, JOBS / "trl_fit.py", folder, PYTHONPATH=str(Path(__file__).parents[2]), FEEDLINE_CACHE=str(folder))
    return reports(folder, 2), job.run(folder, 1, resume=True)


def in_order(batches):
    return sorted(number for batch in batches for number in batch)


@pytest.mark.parametrize(("name", "count"), [("packed", 49), ("unpacked", 21), ("loader", 49)])
def test_two_ranks_train_on_each_conversation_once(runs, name, count):
    assert in_order(joined(rank[name]["seen"] for rank in runs[0])) == list(range(count))


@pytest.mark.parametrize("name", RUNS)
def test_a_resume_on_one_process_sees_the_remaining_samples_and_reaches_the_same_weights(runs, name):
    ranks, resumed = runs
    remaining = in_order(joined(rank[name]["seen"] for rank in ranks)[3 * 2 :])
    assert remaining and in_order(resumed[name]["seen"]) == remaining
    for rank in ranks:
        assert resumed[name]["weights"] == pytest.approx(rank[name]["weights"], abs=1e-5)
        assert resumed[name]["loss"] == pytest.approx(rank[name]["loss"], abs=1e-3)


@pytest.mark.parametrize("name", ["dataset", "loader"])
def test_evaluation_on_two_ranks_counts_each_conversation_once(tiny, runs, name):
    import torch

    model, losses = tiny.make_model(), []
    for row in tiny.chats(3):
        losses.append(model(torch.tensor(row["tokens"])[None], labels=torch.tensor(row["labels"])[None]).loss.item())
    first, second = (rank["evaluation"] for rank in runs[0])
    assert (first["seen"], second["seen"]) == ([0, 2] * 2, [1] * 2)
    assert first[f"eval_{name}_loss"] == second[f"eval_{name}_loss"] == pytest.approx(np.mean(losses))
    assert first[f"eval_{name}_entropy"] == second[f"eval_{name}_entropy"] > 0
