# Airflow and Spark come from one base and one pyspark, so their Python and Spark versions agree.
FROM python:3.11.13-slim-bookworm AS spark
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openjdk-17-jre-headless procps \
    && rm -rf /var/lib/apt/lists/*
# All that a Spark worker needs. The provider ships its engine with each job.
RUN pip install --no-cache-dir pyspark==4.3.0 pylance==15.0.0 pyarrow==27.0.0 numpy==2.4.6
# For the embedding example.
RUN pip install --no-cache-dir onnxruntime "tokenizers>=1" huggingface-hub
ENV SPARK_HOME=/usr/local/lib/python3.11/site-packages/pyspark
RUN useradd --create-home lance && install -d -o lance /shared
USER lance
WORKDIR /home/lance

FROM spark AS airflow
USER root
COPY . /src
RUN pip install --no-cache-dir /src "apache-airflow[postgres]==3.3.2" pyspark-client==4.3.0
USER lance
RUN mkdir -p /home/lance/airflow/logs
