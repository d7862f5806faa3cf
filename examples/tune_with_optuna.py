"""Tune a config's learning rate, dropout and batch size with Optuna, which stops unpromising trials early.

It needs `pip install optuna`. Each trial is an ordinary run, so `fei compare runs/tuning/*` tabulates them.
"""

from dataclasses import dataclass
from pathlib import Path

import optuna

import fei

CONFIG = Path(__file__).parent.parent / "configs" / "digits.yaml"


@dataclass
class Prune(fei.callbacks.Callback):
    """Reports each epoch's validation loss, and ends a trial that lags behind the earlier ones."""

    trial: optuna.Trial

    def on_epoch_end(self, run: fei.callbacks.Run) -> None:
        self.trial.report(run.scores["val_loss"], run.epoch)
        if self.trial.should_prune():
            run.stop()


def overrides(trial: optuna.trial.BaseTrial) -> list[str]:
    """The search space, written as on the command line. A number picks an item of a list."""
    return [
        f"train.optimizer.adam.lr={trial.suggest_float('lr', 1e-4, 3e-2, log=True):.3g}",
        f"model.layers.8.dropout.rate={trial.suggest_float('dropout', 0, 0.5):.2f}",
        f"data.batch_size={trial.suggest_categorical('batch_size', [32, 64, 128])}",
    ]


def main(trials: int = 20, epochs: int = 10, folder: str = "runs/tuning") -> optuna.Study:
    def objective(trial: optuna.Trial) -> float:
        experiment = fei.load_config(CONFIG, [*overrides(trial), f"train.epochs={epochs}"])
        experiment.callbacks.append(Prune(trial))
        history = experiment.run(Path(folder, str(trial.number)), progress=False)
        if len(history) < epochs:
            raise optuna.TrialPruned
        return min(scores["val_loss"] for scores in history)

    study = optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=trials, catch=[fei.errors.Diverged])
    return study


if __name__ == "__main__":
    best = main().best_trial
    print(f"The lowest validation loss, {best.value:.4f}, is in runs/tuning/{best.number}. To train it for longer:")
    print("fei train", CONFIG, *overrides(best))
