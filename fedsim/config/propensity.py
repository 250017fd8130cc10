"""`data.weights=FOLDER`: that run's fit of the treatment, as plain values of the config."""

import json
from pathlib import Path
from typing import Any

from fedsim.base import files
from fedsim.base.errors import InputError
from fedsim.data.formula.design import term_name

FIT_ONE = "Fit the treatment with a formula, as in 'data.formula=treated ~ age + sex'."


def weights_named(name: str) -> str | dict[str, Any]:
    """A column's name stays as it is."""
    folder = Path(name).expanduser()
    if not (folder / "config.yaml").is_file():
        if folder.parent.name and folder.parent.is_dir():
            raise InputError(f"data.weights: there is no run in {folder}. {FIT_ONE}")
        return name
    if not (folder / "summary.json").is_file():
        raise InputError(f"data.weights: the run in {folder} hasn't finished. Resume it.")
    data = files.read_yaml(folder / "config.yaml")["data"]
    try:
        result = json.loads(files.read_text(folder / "summary.json"))["result"]
    except ValueError:
        raise InputError(f"{folder / 'summary.json'} is damaged. {files.RESTORE}") from None
    schema = files.read_arrays(folder / "model.safetensors")[1]["schema"]
    is_logistic = result.get("family") == "binomial" and "variances" not in result
    has_two_classes = len(schema["classes"] or ()) == 2
    if not (data.get("formula") and is_logistic and has_two_classes and "errors" in result):
        raise InputError(f"data.weights: {folder} holds no logistic fit by glm. {FIT_ONE}")
    if not result["converged"]:
        raise InputError(f"data.weights: the fit in {folder} had not converged. Raise its rounds.")
    if data.get("positive"):
        raise InputError(
            f"data.weights: the fit in {folder} has data.positive. Write the treatment as a "
            "condition instead, as in 'data.formula=I(arm == \"new\") ~ age'."
        )
    products, estimates = schema["design"]["products"], result["coefficients"]
    slopes = [estimates.pop(term_name(each)) or 0.0 for each in products]  # 0 for an aliased one
    by_client = {term[len("intercept[") : -1]: value for term, value in estimates.items()}
    return {
        "formula": data["formula"],
        "treatment": schema["classes"],
        "columns": schema["columns"],
        "products": products,
        "slopes": slopes,
        "intercept": estimates.get("intercept", by_client or 0.0),
    }
