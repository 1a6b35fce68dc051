"""Runs Hugging Face's `Trainer`, or TRL's `SFTTrainer`, on a feedline loader."""

import contextlib
import functools
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from feedline.dataset._dataset import Dataset
from feedline.errors import ConfigError, StateError
from feedline.loader._loader import Loader
from feedline.plan._mesh import Mesh
from feedline.trainers._transformers_boundaries import count_context_peers
from feedline.trainers._transformers_feeds import EvaluationFeed, TrainingFeed
from feedline.trainers._transformers_inputs import CheckedCollator, ModelInputs
from feedline.trainers._trl_inputs import SftInputs, choose_collate
from feedline.trainers._trl_setup import check_options, get_original, has_hf_data, is_sft, make_stand_in

STATE_FILE = "feedline_state.json"


class TrainerMixin:
    """Lets `train_dataset` and `eval_dataset` be a `fl.Loader` or a `fl.Dataset`.

    Put it first among the bases: `class MyTrainer(TrainerMixin, Trainer)`, or likewise with TRL's `SFTTrainer`. Each
    checkpoint then holds the loader's state, and a resume loads it instead of skipping batches. Other datasets go the
    trainer's usual way.
    """

    # Trainer's own.
    accelerator: Any
    args: Any
    model: Any
    state: Any
    train_dataset: Any
    eval_dataset: Any
    data_collator: Any
    _signature_columns: Any
    _train_batch_size: int

    _training: TrainingFeed | None = None
    _evaluating: EvaluationFeed | None = None
    # A loader that the caller made, and where it stood before this trainer used it.
    _origin: tuple[Loader, dict[str, Any]] | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        earlier = cls.__mro__[1 : cls.__mro__.index(TrainerMixin)]
        if any(base.__module__ == "transformers.trainer" for base in earlier):
            name = next(base.__name__ for base in earlier if hasattr(base, "get_train_dataloader"))
            raise ConfigError(f"TrainerMixin must come first: write `class {cls.__name__}(TrainerMixin, {name})`")

    def __init__(self, *arguments: Any, **options: Any) -> None:
        if not is_sft(self):
            super().__init__(*arguments, **options)
            return
        values = [*arguments, *options.values()]
        args = next((value for value in values if getattr(value, "assistant_only_loss", False) is True), None)
        with contextlib.ExitStack() as undo:
            if args is not None and not has_hf_data(values):
                # TRL would insist on a template with markers, which fl.text.Chat can do without.
                undo.enter_context(_override(args, assistant_only_loss=False))
            swap = functools.partial(make_stand_in, conversational=args is not None)
            super().__init__(*map(swap, arguments), **{name: swap(value) for name, value in options.items()})
        self.train_dataset, self.eval_dataset = get_original(self.train_dataset), get_original(self.eval_dataset)

    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, Loader | Dataset):
            return self._base().get_train_dataloader()
        return self._loader_for(self.train_dataset, training=True)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(data, str):
            data = self.eval_dataset[data]
        if not isinstance(data, Loader | Dataset):
            return self._base().get_eval_dataloader(eval_dataset)
        return self._loader_for(data, training=False)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader | Dataset):
            return self._base().get_test_dataloader(test_dataset)
        return self._loader_for(test_dataset, training=False)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TrainingFeed):
            return dataloader
        return self._base().get_resumed_dataloader(dataloader, num_batches)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, Loader):
            return self._base().evaluation_loop(dataloader, *arguments, **options)
        self._check_peers(dataloader)
        feed = EvaluationFeed(dataloader, self._inputs_for(dataloader, training=False), self.accelerator, self._peers())
        with _override(self, _evaluating=feed, gather_function=feed.gather), contextlib.closing(feed):
            return self._base().evaluation_loop(feed, *arguments, **options)

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        results = self._base().prediction_step(*arguments, **options)
        if self._evaluating is not None:
            self._evaluating.loss_is_next = results[0] is not None
        return results

    def _inner_training_loop(self, *arguments: Any, resume_from_checkpoint: str | None = None, **options: Any) -> Any:
        # The wrapping is done here, so that it also covers a subclass that overrides `get_train_dataloader`.
        make = self.get_train_dataloader
        with contextlib.ExitStack() as undo:

            def make_feed() -> Any:
                loader = make()
                if not isinstance(loader, Loader):
                    return loader
                self._check_accumulation(loader)
                self._check_peers(loader)
                self._restore(loader, resume_from_checkpoint)
                feed = TrainingFeed(loader, self._inputs_for(loader, training=True))
                undo.enter_context(_override(self, _training=feed))
                if not hasattr(self._base(), "get_resumed_dataloader"):
                    # Older releases have no hook for their skipping, only this switch.
                    undo.enter_context(_override(self.args, ignore_data_skip=True))
                return feed

            undo.enter_context(_override(self, get_train_dataloader=make_feed))
            run = self._base()._inner_training_loop
            return run(*arguments, resume_from_checkpoint=resume_from_checkpoint, **options)

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **options: Any) -> None:
        # Written first: Trainer's own state, which comes last, then vouches for a whole checkpoint.
        if self._training is not None and self.args.should_save:
            folder = Path(self._base()._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(self._training.loader.state_dict()))
        self._base()._save_checkpoint(model, trial, *arguments, **options)

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        """TRL's, which tokenises, cuts and packs."""
        if is_sft(self) and isinstance(data := get_original(dataset), Loader | Dataset):
            return data
        return self._base()._prepare_dataset(dataset, *arguments, **options)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *arguments: Any) -> None:
        """TRL's, which reads the columns of Hugging Face datasets."""
        others = {name: data for name, data in datasets.items() if not isinstance(data, Loader | Dataset)}
        self._base()._reject_skip_prepare_without_labels(others, *arguments)

    def _base(self) -> Any:
        """Trainer's methods, which a type checker cannot see from a mixin."""
        return super()

    def _peers(self) -> int:
        """How many neighbouring ranks take the same rows: those of one tensor- or context-parallel group."""
        return int(getattr(self._base(), "get_tp_size", lambda: 1)() * count_context_peers(self.accelerator))

    def _check_peers(self, loader: Loader) -> None:
        if (peers := self._peers()) == 1:
            return
        groups, spec = self.args.world_size // peers, loader._session.options.shard_spec()
        if spec.ranks > 1 and (spec.rank, spec.ranks) != (self.args.process_index // peers, groups):
            raise ConfigError(
                f"each {peers} neighbouring ranks form a tensor- or context-parallel group and need the same rows, but "
                f"this loader makes rank {self.args.process_index} data rank {spec.rank} of {spec.ranks}; give it "
                f'mesh=fl.Mesh({{"dp": {groups}, "tp": {peers}}}), or pass Trainer the dataset'
            )

    def _loader_for(self, data: Loader | Dataset, *, training: bool) -> Loader:
        """A dataset gets the loader that the training arguments describe."""
        if isinstance(data, Loader):
            return data
        args, peers = self.args, self._peers()
        return Loader(
            data,
            self._train_batch_size if training else args.eval_batch_size,
            seed=args.seed if args.data_seed is None else args.data_seed,
            # Padding, which is also Trainer's habit, spares models a batch of no rows.
            tail="drop" if args.dataloader_drop_last else "pad",
            with_info=True,
            collate=self._choose_collate(),
            mesh=Mesh({"dp": args.world_size // peers, "tp": peers}, rank=args.process_index),
            workers=args.dataloader_num_workers,
            output="torch",
        )

    def _choose_collate(self) -> Any:
        if is_sft(self):
            return choose_collate(self)
        fields = self._accepted_fields()
        return self.data_collator if fields is None else CheckedCollator(self.data_collator, fields, self)

    def _inputs_for(self, loader: Loader, *, training: bool) -> ModelInputs:
        if not is_sft(self):
            return ModelInputs(self, loader, self._accepted_fields(), training=training)
        check_options(self, loader)
        return SftInputs(self, loader, training=training)

    def _accepted_fields(self) -> frozenset[str] | None:
        if not self.args.remove_unused_columns:
            return None
        self._base()._set_signature_columns_if_needed()
        return frozenset(self._signature_columns)

    def _check_accumulation(self, loader: Loader) -> None:
        steps = self.args.gradient_accumulation_steps
        if steps % loader._accumulate:
            raise ConfigError(
                f"the loader has accumulate={loader._accumulate} but gradient_accumulation_steps={steps}, so a "
                "checkpoint could fall inside one of the loader's steps; make the two equal"
            )

    def _restore(self, loader: Loader, checkpoint: str | None) -> None:
        if self._origin is None or self._origin[0] is not loader:
            self._origin = (loader, loader.state_dict())
        if checkpoint is not None:
            try:
                loader.load_state_dict(_read_state(Path(checkpoint, STATE_FILE)))
                return
            except StateError as error:
                if not self.args.ignore_data_skip:
                    raise StateError(f"{error}. To start the data afresh, set ignore_data_skip=True") from error
                warnings.warn(f"the data starts afresh: {error}", stacklevel=2)
        # Each `train()` is a run of its own, as in a hyperparameter search.
        loader.load_state_dict(self._origin[1])


def _read_state(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except FileNotFoundError:
        raise StateError(f"{path} is missing: this checkpoint was not saved through TrainerMixin") from None
    except ValueError as error:
        raise StateError(f"{path} is damaged ({error})") from error


@contextlib.contextmanager
def _override(owner: Any, **attributes: Any) -> Iterator[None]:
    """Sets instance attributes for a while."""
    own = dict(vars(owner))
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            if name in own:
                vars(owner)[name] = own[name]
            else:
                del vars(owner)[name]
