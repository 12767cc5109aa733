"""The model card of a timm export: how to load the model, and its data, method and scores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from longtail.trainer.checkpoint.results_file import results_if_whole
from longtail.trainer.evaluation.results import Results
from longtail.trainer.model.metadata import ModelMetadata
from longtail.trainer.report.formatting import SCORE_TITLES, interval_text, percent, support_of

HEADER = """---
library_name: timm
pipeline_tag: image-classification
tags: [timm, image-classification, long-tailed]
---
# An image classifier trained with longtail

```python
import timm
from PIL import Image

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # or "hf-hub:NAME"
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
probabilities = model(transform(Image.open("photo.jpg").convert("RGB"))[None]).softmax(1)[0]
print(model.pretrained_cfg["label_names"][probabilities.argmax()], probabilities.max().item())
```"""


def model_card(run: Path, metadata: ModelMetadata, prior: str, notes: list[str]) -> str:
    """Return the card as Markdown. It has scores only if `run` is a finished run's folder."""
    results, architecture = results_if_whole(run), metadata.architecture
    counts = [count for count in metadata.train_counts if count]
    method = {"backbone": architecture.model, "image_size": architecture.image_size, "network": architecture.network}
    if results:
        method |= {"recipe": results["recipe"], "seed": results["seed"]}
        method |= {"stages": [{"name": stage["name"], "epochs": stage["epochs"]} for stage in results["stages"]]}
    # The settings may hold the user's own words, which stay plain text in an indented block.
    settings = yaml.safe_dump(method | {"class_prior": prior}, sort_keys=False)
    sections = [
        HEADER,
        "## Data",
        f"The model was trained on {sum(counts):,} images of {len(counts):,} classes. The largest class has "
        f"{max(counts):,} images, and the smallest has {min(counts):,}. `config.json` has the names of the classes.",
        "## Method",
        "\n".join(f"    {line}" for line in settings.splitlines()),
        "The calibration and the class prior are built into the last layer, and any adapters into the weights.",
        *notes,
        "## Scores",
        _scores(results) if results else "None are known, since the model was not exported from a finished run.",
    ]
    return "\n\n".join(sections) + "\n"


def _scores(results: Results) -> str:
    split = results["split"] if results["split"] in ("train", "val", "test") else "scored"
    lines = [
        f"Longtail measured these on the {split} split, before the export and without any `--prior` or `--only`. Head, "
        "medium and tail are the classes with many, some and few training images.",
        "",
        "| Accuracy | Percent | 95% interval | Images |",
        "|---|---:|---|---:|",
    ]
    scores: Mapping[str, Any] = results
    for key, title in SCORE_TITLES.items():
        if scores[key] is not None:
            interval, images = interval_text(results["intervals"][key]), support_of(results, key)["images"]
            lines.append(f"| {title} | {percent(scores[key])} | {interval} | {images:,} |")
    return "\n".join(lines)
