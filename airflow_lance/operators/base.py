"""What the operators share."""

from typing import Any

from airflow.sdk import BaseOperator

from airflow_lance.templated import failing_at_once


class LanceOperator(BaseOperator):
    ui_color = "#ffd9c7"

    def render_template(self, *args: Any, **kwargs: Any) -> Any:
        with failing_at_once():
            return super().render_template(*args, **kwargs)
