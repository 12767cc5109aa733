"""The base class of all settings. It rejects unknown keys, and reports the first error in a short message."""

from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from longtail.common.errors import UserError, suggest

Proportion = Annotated[float, Field(ge=0, le=1)]
Settings = dict[str, Any]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


Model = TypeVar("Model", bound=BaseModel)


def validated(model: type[Model], values: Settings, where: str = "") -> Model:
    """Build `model` from `values`, or raise a `UserError` that names the first wrong key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    *parents, last = fault["loc"] or ("",)
    key = ".".join(str(part) for part in (where, *parents, last) if part != "")
    if fault["type"] == "extra_forbidden":
        for parent in parents:
            if isinstance(parent, str):
                annotation: Any = model.model_fields[parent].annotation
                model = (*get_args(annotation), annotation)[0]  # for a list, this is the type of its items
        raise UserError(f"Unknown key '{key}'. {suggest(str(last), model.model_fields) or 'It takes no settings.'}")
    if fault["type"] == "missing":
        raise UserError(f"The key '{key}' is needed.")
    raise UserError(
        f"Bad value for '{key}': {str(fault['input'])[:100]}. {fault['msg'].removeprefix('Value error, ')}."
    )
