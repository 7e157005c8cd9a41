"""Memory plans for tests, made without loading a model."""

from contextlib import closing

from sluice.checkpoint import open_checkpoint
from sluice.components import chosen_draft, chosen_scorer, create_backend
from sluice.planner.plan import make_plan
from sluice.settings import check_settings


def plan_model(model, **choices):
    """Return the plan that `engines.load` would follow with these choices. No weights are read."""
    settings = check_settings({"draft": "none", **choices})
    with (
        closing(open_checkpoint(model, quant=settings.quant)) as checkpoint,
        closing(create_backend(settings)) as backend,
        chosen_draft(checkpoint, settings) as draft,
        chosen_scorer(settings) as scorer,
    ):
        return make_plan(checkpoint, backend, settings, draft=draft, scorer=scorer)
