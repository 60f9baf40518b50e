"""The objectives that a run can name: m3p's own, and those that `objectives.NAME._target_` adds."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from m3p.config.settings import Settings
from m3p.config.targets import TARGET, find_class
from m3p.objectives.base import Objective
from m3p.objectives.contrastive import Contrastive
from m3p.objectives.mc_mlm import MCMLM
from m3p.objectives.mc_mrm import MCMRM
from m3p.objectives.mc_vlm import MCVLM
from m3p.objectives.tlm import TLM
from m3p.objectives.translation_contrastive import TranslationContrastive
from m3p.objectives.translation_distillation import TranslationDistillation
from m3p.objectives.xmlm import XMLM
from m3p.utils.errors import UserError
from m3p.utils.records import describe

# Heads are built and losses are summed in this order, so stored runs depend on it. Add new ones at the end.
OBJECTIVES: dict[str, type[Objective]] = {
    "xmlm": XMLM,
    "mc_mlm": MCMLM,
    "mc_mrm": MCMRM,
    "mc_vlm": MCVLM,
    "contrastive": Contrastive,
    "tlm": TLM,
    "translation_contrastive": TranslationContrastive,
    "translation_distillation": TranslationDistillation,
}


def build_objectives(settings: Settings) -> list[Objective]:
    """The enabled ones: ours, and then the user's in the order of their names."""
    names = [*OBJECTIVES, *sorted(settings.objectives.keys() - OBJECTIVES.keys())]
    for name in names[len(OBJECTIVES) :]:
        if TARGET not in (settings.objectives[name].model_extra or {}):
            raise UserError(
                f"There is no objective {name}. Ours are {', '.join(OBJECTIVES)}; "
                f"add your own with +objectives.{name}.{TARGET}=package.Class."
            )
    return [_build(name, settings) for name in names if settings.objectives[name].enabled]


def objective_defaults(settings: Settings) -> dict[str, Any]:
    """By dotted key, the default of each setting that an enabled objective's class declares."""
    return {
        f"objectives.{objective.name}.{name}": field.get_default(call_default_factory=True)
        for objective in build_objectives(settings)
        for name, field in type(objective).model_fields.items()
        if name not in Objective.model_fields and not field.is_required()
    }


def _build(name: str, settings: Settings) -> Objective:
    key, options = f"objectives.{name}", dict(settings.objectives[name].model_extra or {})
    kind = find_class(key, options, Objective) if TARGET in options else OBJECTIVES[name]  # type: ignore[type-abstract]
    options.pop(TARGET, None)
    if not hasattr(kind, "stream"):
        raise UserError(f'{key}: {kind.__name__} must say which stream it reads, as in stream = "pairs".')
    try:
        objective = kind.model_validate(
            options | {"name": name, "weight": settings.objectives[name].weight, "settings": settings}
        )
    except ValidationError as error:
        raise UserError(f"{key}.{describe(error)}.") from None
    if objective.shared_head is None and objective.head_name in {each.shared_head for each in OBJECTIVES.values()}:
        raise UserError(f"{key} would take the name of m3p's own {objective.head_name}. Call it something else.")
    return objective


def metric_titles(objectives: Mapping[str, Objective | type[Objective]]) -> dict[str, str]:
    """How a report titles these objectives' losses and metrics, by the metric's name."""
    titles: dict[str, str] = {}
    for name, objective in objectives.items():
        titles[f"loss/{name}"] = f"{objective.title or name} loss"
        titles |= {objective.metric_name(name, metric): title for metric, title in objective.metric_titles.items()}
    return titles
