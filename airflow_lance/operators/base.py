"""What the operators share."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from airflow.sdk import BaseOperator, Context, XComArg
from airflow.sdk.exceptions import AirflowSkipException, AirflowTaskTimeout
from jinja2 import Environment

from airflow_lance.assets import known_assets
from airflow_lance.lineage import Lineage
from airflow_lance.templated import failing_at_once
from lance_late_fetch.errors import JobError, brief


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

    @contextlib.contextmanager
    def telling_failure(self) -> Iterator[None]:
        """Logs the cause, and skips the retries that cannot mend it."""
        with failing_at_once(), self.logging_failure():
            yield

    @contextlib.contextmanager
    def logging_failure(self) -> Iterator[None]:
        try:
            yield
        except AirflowSkipException:
            raise
        except (Exception, AirflowTaskTimeout) as error:
            self.log.error("Failed: %s", brief(error).splitlines()[0])
            raise

    @contextlib.contextmanager
    def rendering(self, context: Context) -> Iterator[None]:
        """Surrounds the rendering of all templates, which is the first thing that a try does."""
        with self.telling_failure():
            try:
                yield
            except Exception:
                self.log.info("::endgroup::")  # Airflow's UI folds all that is logged before `execute`
                raise

    def try_templates(self, context: Context, jinja_env: Environment) -> None:
        """Raises for a template whose error Airflow must not log."""

    def _do_render_template_fields(
        self,
        parent: Any,
        template_fields: Iterable[str],
        context: Context,
        jinja_env: Environment,
        seen_oids: set[int],
    ) -> None:
        """A mapped task calls this, and not `render_template_fields`. So does each object within a field."""
        with contextlib.ExitStack() as stack:
            if parent is self:
                stack.enter_context(self.rendering(context))
                self._require_outputs_upstream()
                self.try_templates(context, jinja_env)
            super()._do_render_template_fields(parent, template_fields, context, jinja_env, seen_oids)

    def render_template(self, content: Any, *args: Any, **kwargs: Any) -> Any:
        with failing_at_once():
            if not _has_templates(content):
                return super().render_template(content, *args, **kwargs)
            # Airflow would render it in place, so runs in one process would see each other's values. It must not get
            # the copy either: it skips an object whose id it has seen, and the id of a freed copy is used again.
            rendered = copy.copy(content)
            for name in content.template_fields:
                setattr(rendered, name, self.render_template(getattr(content, name), *args, **kwargs))
            return rendered

    def _set_xcomargs_dependencies(self) -> None:
        """Airflow renders a task's output inside an object such as Checks, but would not wait for that task."""
        super()._set_xcomargs_dependencies()
        XComArg.apply_upstream_relationship(self, self._templates_in_options())

    def _templates_in_options(self) -> list[Any]:
        return [_nested_templates(getattr(self, name, None)) for name in self.template_fields]

    def _require_outputs_upstream(self) -> None:
        """A mapped task gets no such dependency, and would take an output that is not there yet for None."""
        needed = {task.task_id for task, _ in XComArg.iter_xcom_references(self._templates_in_options())}
        if not needed:
            return
        missing = needed - self.dag.get_task(self.task_id).get_flat_relative_ids(upstream=True)
        if missing:
            raise JobError(
                f"This task uses the output of {min(missing)}, but does not wait for it. Set that dependency with >>."
            )

    def get_openlineage_facets_on_complete(self, task_instance: Any) -> Any:
        return self.lineage.to_openlineage()


def _has_templates(value: object) -> bool:
    """Whether it is an option's value that has templates of its own, such as Checks."""
    return dataclasses.is_dataclass(value) and hasattr(value, "template_fields")


def _nested_templates(value: Any) -> list[Any]:
    if _has_templates(value):
        return [getattr(value, name) for name in value.template_fields]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return list(map(_nested_templates, value))
    return []
