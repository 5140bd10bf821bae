# A CPU image for SageMaker training. This file has not been built or run on SageMaker.
# docker build -f deploy/sagemaker/Dockerfile -t harness-sagemaker .
FROM python:3.11-bookworm

# The mpi distribution starts its ranks with Open MPI, over ssh. The image holds no key, since
# whoever can pull it could then log in to every job. start.py installs keys when a job starts.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends libopenmpi-dev openmpi-bin openssh-server \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
 && mkdir -p /run/sshd

# .dockerignore limits this to the package's own files, and no layer keeps them.
RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir '/source[s3]' mpi4py sagemaker-training \
 && python -m harness.install_horovod \
 && rm -rf /root/.cache

COPY deploy/sagemaker/entry.py /opt/ml/code/entry.py
COPY deploy/sagemaker/start.py /opt/start.py
ENV SAGEMAKER_PROGRAM=entry.py SAGEMAKER_SUBMIT_DIRECTORY=/opt/ml/code PYTHONUNBUFFERED=1
ENTRYPOINT ["python", "/opt/start.py"]
