"""Does confidence tell right labels from wrong? Run with a model and Banking77's dev.csv."""

import csv
import sys
from pathlib import Path
from statistics import mean
from typing import Literal

from tierline.wire.model import ModelRequest
from tierline.workflows.output import output_type
from tierline_workers.convert.files import resolve_model
from tierline_workers.llama.chat import LlamaModel
from tierline_workers.llama.question import Question


def main(model_name, csv_path):
    with Path(csv_path).open(newline="") as file:
        rows = list(csv.DictReader(file))
    labels = sorted({row["gold"] for row in rows})[::8]
    output = output_type(Literal[tuple(labels)])
    path = resolve_model(model_name, base_dir=Path())
    model = LlamaModel(path, context_tokens=1024, threads=1, params={})
    system = f"Classify the bank customer's message as one of: {', '.join(labels)}."
    right, wrong = [], []
    for row in (row for row in rows if row["gold"] in labels):
        request = ModelRequest(
            messages=[
                {"role": "system", "content": system},
                {"role": "user", "content": row["text"]},
            ],
            max_output_tokens=40,
            output_schema=output.schema,
            wants_confidence=True,
        )
        answer = model.generate(Question(request, timeout_s=120))
        (right if output.parse(answer.text) == row["gold"] else wrong).append(answer.confidence)
    print(f"{len(labels)} labels")
    print(f"{len(right)} right, mean confidence {mean(right):.2f}")
    print(f"{len(wrong)} wrong, mean confidence {mean(wrong):.2f}")
    print(f"AUROC {mean(a > b for a in right for b in wrong):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
