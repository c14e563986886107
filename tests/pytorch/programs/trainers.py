"""Trains with Accelerate, the Hugging Face Trainer and Lightning, on torch's loader and on ours."""

import itertools
import sys

import accelerate
import lightning
import torch
import transformers
from torch.utils import data

import tensorferry as ferry
from tensorferry.torch import DataLoader

FOLDER = sys.argv[1]
OPTIONS = {"batch_size": 4, "shuffle": True, "num_workers": 2}


class Samples(data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return {"x": torch.rand(2) + index, "labels": index}


class Model(lightning.LightningModule):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.linear, self.seen, self.places = torch.nn.Linear(2, 1), [], set()

    def forward(self, x, labels):
        self.seen.append(x.tolist())
        self.places.add(ferry._native.keeps_arena_memory(x))
        return {"loss": (self.linear(x)[:, 0] - labels).abs().mean()}

    def training_step(self, batch):
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def outcome(self):
        return self.seen, self.linear.weight.tolist()


def with_accelerate(loader_class):
    accelerator, model = accelerate.Accelerator(cpu=True), Model()
    loader = loader_class(Samples(), **OPTIONS)
    optimizer, loader = accelerator.prepare(model.configure_optimizers(), loader)
    for batch in itertools.chain(loader, loader):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
    return model


def with_the_trainer(loader_class):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            if loader_class is data.DataLoader:
                return super().get_train_dataloader()
            built = super().get_train_dataloader()
            options = {it: getattr(built, it) for it in ("collate_fn", "worker_init_fn")}
            return self.accelerator.prepare(loader_class(Samples(), **OPTIONS, **options))

    arguments = transformers.TrainingArguments(
        FOLDER,
        per_device_train_batch_size=4,
        num_train_epochs=2,
        dataloader_num_workers=2,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(model := Model(), arguments, train_dataset=Samples()).train()
    return model


def with_lightning(loader_class, callbacks=(), checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        logger=False,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model := Model(), loader_class(Samples(), **OPTIONS), ckpt_path=checkpoint)
    return model


def check_that_lightning_resumes():
    saving = lightning.pytorch.callbacks.ModelCheckpoint
    callbacks = [
        saving(FOLDER, "{step}", every_n_train_steps=1, save_top_k=-1),
        saving(FOLDER, "{epoch}", save_top_k=-1),
    ]
    seen, weights = with_lightning(DataLoader, callbacks).outcome()
    for name, done in [("step=2", 2), ("step=4", 4), ("step=7", 7)]:
        resumed = with_lightning(DataLoader, checkpoint=f"{FOLDER}/{name}.ckpt")
        assert resumed.outcome() == (seen[done:], weights), name
    # From here Lightning loads no loader's state.
    assert len(with_lightning(DataLoader, checkpoint=f"{FOLDER}/epoch=0.ckpt").seen) == 4


def check(train, loader_class, reference):
    model = train(loader_class)
    assert model.outcome() == reference.outcome(), train
    assert (reference.places, model.places) == ({False}, {True}), train


if __name__ == "__main__":
    references = {
        it: it(data.DataLoader) for it in (with_accelerate, with_the_trainer, with_lightning)
    }
    for train, reference in references.items():
        assert len(reference.seen) == 8
        check(train, DataLoader, reference)
    check_that_lightning_resumes()
    ferry.install()
    for train, reference in references.items():
        check(train, data.DataLoader, reference)
    print("all checked")
