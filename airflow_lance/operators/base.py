"""What the operators share."""

from typing import Any

from airflow.sdk import BaseOperator

from airflow_lance.lineage import Lineage
from airflow_lance.templated import failing_at_once


class LanceOperator(BaseOperator):
    ui_color = "#ffd9c7"
    #: Set by `execute`.
    lineage = Lineage()

    def render_template(self, *args: Any, **kwargs: Any) -> Any:
        with failing_at_once():
            return super().render_template(*args, **kwargs)

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        return self.lineage.to_openlineage()
