"""`fei eval`: evaluates a trained model on labelled data."""

import json
import math
from typing import Annotated

import typer

from fei.cli.evaluation.labelled_data import labelled_data
from fei.cli.evaluation.predictions import main_answer
from fei.cli.evaluation.result import Evaluation
from fei.cli.model_loading import find_checkpoint, held_out_checkpoint, input_renamer, load_trained
from fei.cli.options import Best, Labelled, TableOptions, Trained
from fei.cli.terminal import echo, echo_pairs, pluralize
from fei.data.chat_format import predicts_tokens


def evaluate(
    trained: Trained,
    file: Labelled = None,
    options: TableOptions = None,
    best: Best = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as one JSON object.")] = False,
) -> None:
    """Score a trained model on labelled data, beside a baseline that always gives the same answer."""
    checkpoint = find_checkpoint(trained, best)
    checkpoint = held_out_checkpoint(checkpoint) if file is None else checkpoint
    module = load_trained(checkpoint)
    dataset, source, metrics, train = labelled_data(module, checkpoint, file, options)

    if as_json or main_answer(module) is None:
        scores = module.score(dataset, metrics, make_binding=input_renamer(module))
    else:
        evaluation = Evaluation.run(module, dataset, source, metrics, train)
        if evaluation.predictions:
            echo(f"{checkpoint} on {evaluation.subject}\n{evaluation.figures}")
            return
        scores = {name: score for name, (score, _) in evaluation.figures.scores.items()}
    if predicts_tokens(module.preprocessing):
        scores.setdefault("perplexity", math.exp(scores["loss"]) if not scores["loss"] > 700 else math.inf)
    if as_json:
        print(json.dumps({name: score if math.isfinite(score) else None for name, score in scores.items()}))
    else:
        echo(f"{checkpoint} on {pluralize(dataset.rows, 'row')} of {source}")
        echo_pairs([(f"  {name}", f"{score:.6g}") for name, score in scores.items()])
