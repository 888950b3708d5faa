"""The private names of Airflow and its Spark provider that this package uses. After an upgrade, look here first."""

import inspect
import re

from airflow._shared.secrets_masker import _secrets_masker
from airflow.models import taskinstance
from airflow.providers.apache.spark.hooks.spark_submit import SparkSubmitHook
from airflow.providers.apache.spark.operators.spark_submit import SparkSubmitOperator
from airflow.sdk import BaseOperator
from airflow.sdk.log import mask_secret, redact

from tests.support.manual import ROOT
from tests.support.tasks import connect

OF_THE_HOOK = {
    *("_py_files", "_connection", "_properties_file", "_conf", "_submit_sp", "_env_vars", "_env", "_verbose"),
    *(
        "_driver_class_path",
        "_get_spark_binary_path",
        "_build_spark_common_args",
        "_process_spark_submit_log",
        "_is_yarn_cluster_mode",
        "_yarn_application_id",
    ),
}
OF_THE_OPERATOR = {
    "_conn_id",
    "_deploy_mode",
    "_hook",
    "_get_hook",
    "_K8S_DRIVER_STATUS_KEY",
    "_yarn_track_via_rm_api",
}


def test_spark_provider_has_the_private_names(monkeypatch):
    conn_id = connect(monkeypatch, conn_type="spark", host="local[1]")
    hook, operator = SparkSubmitHook(conn_id=conn_id), SparkSubmitOperator(task_id="t", conn_id=conn_id)
    assert [name for name in OF_THE_HOOK if not hasattr(hook, name)] == []
    assert [
        name for name in {*OF_THE_OPERATOR, "external_id_key", "durable"} if not hasattr(operator, name)
    ] == []
    assert hook._connection.keys() >= {"master", "deploy_mode", "spark_binary"}


def test_no_other_private_name_of_the_provider_is_used():
    code = "".join(
        (ROOT / "airflow_lance" / name).read_text()
        for name in ("launchers/airflow_hook.py", "operators/spark_job.py")
    )
    theirs = set(
        re.findall(
            r"\b_[a-zA-Z]\w+", inspect.getsource(SparkSubmitHook) + inspect.getsource(SparkSubmitOperator)
        )
    )
    assert set(re.findall(r"(?:\.|def )(_[a-zA-Z]\w+)", code)) & theirs == OF_THE_HOOK | OF_THE_OPERATOR


def test_hook_passes_its_environment_to_spark_submit():
    assert "env.update(self._env)" in inspect.getsource(SparkSubmitHook.submit)


def test_clear_sets_max_tries_to_the_tries_so_far_plus_retries():
    """tests/system/test_scheduler.py sees the effect under a real scheduler."""
    assert "ti.max_tries = ti.try_number + task.retries" in inspect.getsource(
        taskinstance.clear_task_instances
    )


def test_maskers():
    assert "token" in _secrets_masker().sensitive_variables_fields
    mask_secret(["a dummy contract secret"])
    assert (redact("a dummy contract secret"), redact("anything", "api_token")) == ("***", "***")


def test_operators_find_their_upstream_tasks_through_one_method():
    assert "self._set_xcomargs_dependencies()" in inspect.getsource(inspect.getmodule(BaseOperator))
