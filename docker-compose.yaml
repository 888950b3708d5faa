# A stack for trying the example DAGs: `docker compose up`, then open http://127.0.0.1:8080.
# It has no login and dummy keys. Its tables outlive a restart, until `docker compose down --volumes`.

x-airflow: &airflow
  build: { context: ., dockerfile: docker/Dockerfile, target: airflow }
  environment:
    AIRFLOW__API_AUTH__JWT_SECRET: a-dummy-secret-for-a-stack-that-listens-only-on-the-loopback-address
    AIRFLOW__API__SECRET_KEY: another-dummy-secret
    AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION: "false"
    AIRFLOW__CORE__DAGS_FOLDER: /src/dags
    AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
    AIRFLOW__CORE__EXECUTOR: LocalExecutor
    AIRFLOW__CORE__FERNET_KEY: YS1kdW1teS1rZXktb2YtdGhpcnR5LXR3by1ieXRlcyE=
    AIRFLOW__CORE__LOAD_EXAMPLES: "false"
    AIRFLOW__CORE__PARALLELISM: "4"
    AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS: "true"
    AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:airflow@postgres/airflow
    AIRFLOW_CONN_LAKE: '{"conn_type": "lance", "host": "http://s3:9000", "login": "dummy-id", "password": "dummy-key"}'
    AIRFLOW_CONN_SPARK_DEFAULT: '{"conn_type": "spark", "host": "spark://spark-master", "port": 7077}'
    AWS_EC2_METADATA_DISABLED: "true"
    LANCE_EXAMPLE_BLOCKLIST: /shared/blocklist.parquet
    LANCE_EXAMPLE_ROOT: s3://lake
  volumes:
    - ./dags:/src/dags:ro
    - ./docker/seed.py:/src/seed.py:ro
    - logs:/home/lance/airflow/logs
    - shared:/shared
  depends_on:
    init: { condition: service_completed_successfully }

x-spark: &spark
  build: { context: ., dockerfile: docker/Dockerfile, target: spark }
  environment:
    AWS_EC2_METADATA_DISABLED: "true"
  volumes:
    - shared:/shared

services:
  postgres:
    image: postgres:16.9-bookworm
    environment: { POSTGRES_USER: airflow, POSTGRES_PASSWORD: airflow }
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, airflow]
      interval: 2s
      retries: 30

  s3:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      # Its parts find each other at an address that stays the same in a new container.
      - -ip=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=100
      - -volume.preStopSeconds=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=9000
      - -s3.port.iceberg=0
    environment: { AWS_ACCESS_KEY_ID: dummy-id, AWS_SECRET_ACCESS_KEY: dummy-key }
    ports: ["127.0.0.1:9000:9000"]
    volumes:
      - lake:/data
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:9000/healthz"]
      interval: 2s
      retries: 60

  spark-master:
    <<: *spark
    command: [spark-class, org.apache.spark.deploy.master.Master, --host, spark-master, --webui-port, "8081"]
    ports: ["127.0.0.1:8081:8081"]

  spark-worker:
    <<: *spark
    command: [spark-class, org.apache.spark.deploy.worker.Worker, --work-dir, /tmp/work, "spark://spark-master:7077"]
    depends_on: [spark-master]

  init:
    <<: *airflow
    command: [sh, -c, "airflow db migrate && python /src/seed.py"]
    depends_on:
      postgres: { condition: service_healthy }
      s3: { condition: service_healthy }

  api-server:
    <<: *airflow
    command: [airflow, api-server]
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8080/api/v2/version')"]
      interval: 5s
      retries: 30

  dag-processor:
    <<: *airflow
    command: [airflow, dag-processor]

  triggerer:
    <<: *airflow
    command: [airflow, triggerer]

  # Tasks run here, and so do their Spark drivers.
  scheduler:
    <<: *airflow
    command: [airflow, scheduler]
    depends_on:
      api-server: { condition: service_healthy }
      spark-worker: { condition: service_started }

volumes:
  lake:
  logs:
  shared:
