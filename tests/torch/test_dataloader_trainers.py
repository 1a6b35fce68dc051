import pytest

import feedline as fl

pytestmark = pytest.mark.heavy


def test_accelerate_prepares_and_shards_it_into_a_loader_of_its_own():
    accelerate = pytest.importorskip("accelerate")
    loader = fl.torch.DataLoader(range(8), batch_size=2, num_workers=1)
    prepared = accelerate.Accelerator(cpu=True).prepare(loader)
    assert [batch.tolist() for batch in prepared] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert prepared.num_workers == 1
    assert not hasattr(prepared, "report")  # the docs say that our additions do not survive
    shards = [accelerate.data_loader.prepare_data_loader(loader, num_processes=2, process_index=i) for i in range(2)]
    assert [[batch.tolist() for batch in shard] for shard in shards] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stop", [2, 4, 6])
def test_lightning_resumes_it_inside_an_epoch_and_at_its_end(tmp_path, workers, stop):
    lightning, torch = pytest.importorskip("lightning"), pytest.importorskip("torch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(1)), []

        def training_step(self, batch, index):
            self.seen.append(batch.tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(checkpoint=None):
        model, generator = Model(), torch.Generator().manual_seed(0)
        loader = fl.torch.DataLoader(range(8), batch_size=2, shuffle=True, generator=generator, num_workers=workers)
        when = {"every_n_epochs": 1} if stop == 4 else {"every_n_train_steps": 2}
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], **quiet).fit(
            model, loader, ckpt_path=checkpoint
        )
        return model.seen

    whole, rest = fit(), fit(tmp_path / f"step={stop}.ckpt")
    assert len(rest) == 8 - stop
    # Lightning never asks past an epoch's last batch, so later shuffles need not match; the saved epoch must.
    inside = -stop % 4
    assert rest[:inside] == whole[stop : stop + inside]
    assert sorted(index for batch in (whole[:stop] + rest)[4:] for index in batch) == list(range(8))


@pytest.mark.parametrize(("sized", "steps", "warned"), [(False, 2, True), (True, 2, False), (False, 4, False)])
def test_a_lightning_checkpoint_that_would_lose_a_batch_gets_a_warning(tmp_path, recwarn, sized, steps, warned):
    lightning = pytest.importorskip("lightning")
    demos = pytest.importorskip("lightning.pytorch.demos.boring_classes")

    class Rows(demos.RandomIterableDataset):
        if sized:

            def __len__(self):
                return self.count

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=steps)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "limit_val_batches": 0}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[saver], **quiet)
    trainer.fit(demos.BoringModel(), fl.torch.DataLoader(Rows(32, 4)))
    assert any("one batch ahead" in str(warning.message) for warning in recwarn) == warned
