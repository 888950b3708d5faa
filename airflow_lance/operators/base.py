"""What the operators share."""

from collections.abc import Iterable, Mapping
from typing import Any

from airflow.sdk import BaseOperator

from airflow_lance.assets import known_assets
from airflow_lance.lineage import Lineage
from airflow_lance.templated import failing_at_once


class LanceOperator(BaseOperator):
    ui_color = "#ffd9c7"
    #: Set by `execute`.
    lineage = Lineage()

    def declare_tables(
        self, arguments: Mapping[str, Any], reads: Iterable[object], writes: Iterable[object] = ()
    ) -> None:
        """Declares the tables as inlets and outlets, unless the DAG's author has listed those."""
        if arguments.get("inlets") is None:
            self.add_inlets(known_assets(reads))
        if arguments.get("outlets") is None:
            self.add_outlets(known_assets(writes))

    def render_template(self, *args: Any, **kwargs: Any) -> Any:
        with failing_at_once():
            return super().render_template(*args, **kwargs)

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        return self.lineage.to_openlineage()
