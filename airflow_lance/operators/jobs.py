"""The operators that run on Spark. `lance_late_fetch/verbs/publishing.py` has their arguments."""

from collections.abc import Sequence

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException
from jinja2 import Environment, TemplateError

from airflow_lance.operators.spark_job import LanceSparkJobOperator
from lance_late_fetch import verbs
from lance_late_fetch.errors import JobError, TransientError


class _LanceSqlOperator(LanceSparkJobOperator):
    """Its SQL may be the path of a file."""

    template_ext: Sequence[str] = (".sql",)
    template_fields_renderers = {"sql": "sql", "sources": "json", "parameters": "json"}  # noqa: RUF012


class LanceLateFetchSparkOperator(_LanceSqlOperator):
    """Takes the arguments of SparkSubmitOperator too, except `application`. Returns the receipt."""

    verb = verbs.Publish


class LanceBackfillOperator(_LanceSqlOperator):
    """Takes the arguments of SparkSubmitOperator too. Returns the partitions that were `published` and `skipped`."""

    verb = verbs.Backfill


class LanceUpsertOperator(_LanceSqlOperator):
    """Takes the arguments of SparkSubmitOperator too, except `application`. Returns the receipt."""

    verb = verbs.Upsert


class LanceAddColumnsOperator(LanceSparkJobOperator):
    """Takes the arguments of SparkSubmitOperator too, except `application`. Returns the receipt."""

    verb = verbs.AddColumns


class LanceRevertOperator(LanceSparkJobOperator):
    """Takes the arguments of SparkSubmitOperator too, except `application`. Returns the receipt."""

    verb = verbs.Revert


class _LanceWithholdingOperator(_LanceSqlOperator):
    """Its SQL and its parameters must reach no log."""

    def try_templates(self, context: Context, jinja_env: Environment) -> None:
        """Airflow logs a template that it cannot render, so these are tried first."""
        for option in self.verb.options():
            if option.kind not in (verbs.Kind.SQL, verbs.Kind.PARAMETERS):
                continue
            try:
                self.render_template(getattr(self, option.name), context, jinja_env, set())
            except (TemplateError, AirflowFailException) as error:
                raise JobError(
                    f"The template in {option.name} cannot be rendered ({type(error).__name__}). "
                    "It is withheld, because it may have the values to delete."
                ) from None
            except Exception as error:  # noqa: BLE001  A template may look up anything, and that may fail.
                raise TransientError(
                    f"The template in {option.name} has failed ({type(error).__name__})."
                ) from None


class LanceDeleteOperator(_LanceWithholdingOperator):
    """Takes the arguments of SparkSubmitOperator too. Airflow keeps the condition as a rendered field."""

    verb = verbs.Delete


class LanceTakedownOperator(_LanceWithholdingOperator):
    """Takes the arguments of SparkSubmitOperator too. Airflow keeps the query as a rendered field."""

    verb = verbs.Takedown
