"""RecTools' SASRec on a CSV log of user, item and time, for next_item.py. It runs in an environment of its own.

Usage: python sasrec.py LOG OUTPUT MAX_SECONDS. It writes each user's top ten, and prints the seconds and the epochs.
"""

import sys
import tempfile
import time

import pandas as pd
import torch
from pytorch_lightning import Trainer, seed_everything
from pytorch_lightning.callbacks import EarlyStopping, ModelCheckpoint
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.transformers.utils import leave_one_out_mask

log_path, output_path, max_seconds = sys.argv[1:]
seed_everything(0, verbose=False)
log = pd.read_csv(log_path).rename(columns={"user": "user_id", "item": "item_id"})
dataset = Dataset.construct(log.assign(weight=1.0, datetime=pd.to_datetime(range(len(log)), unit="s")))
with tempfile.TemporaryDirectory() as directory:
    checkpoint = ModelCheckpoint(directory, monitor="val_loss")
    trainer = Trainer(
        max_epochs=500,
        max_time={"seconds": int(max_seconds)},
        callbacks=[EarlyStopping("val_loss", patience=20), checkpoint],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    # Small enough for a CPU: the defaults are 256 factors and 100 positions.
    model = SASRecModel(
        n_factors=64,
        n_heads=2,
        session_max_len=100 if len(log) > 50 * log["user_id"].nunique() else 20,
        lr=0.003,
        get_val_mask_func=leave_one_out_mask,
        get_val_mask_func_kwargs={"val_users": min(2000, log["user_id"].nunique())},
        get_trainer_func=lambda: trainer,
    )
    start = time.perf_counter()
    model.fit(dataset)
    seconds, fitted = time.perf_counter() - start, model.fit_trainer
    best = torch.load(fitted.checkpoint_callback.best_model_path, weights_only=False)
model.lightning_model.load_state_dict(best["state_dict"])
top = model.recommend(log["user_id"].unique(), dataset, 10, filter_viewed=True)
top.rename(columns={"user_id": "user", "item_id": "item"}).to_csv(output_path, index=False)
print(f"{seconds:.0f} s, {fitted.current_epoch} epochs, best epoch {best['epoch'] + 1}")
