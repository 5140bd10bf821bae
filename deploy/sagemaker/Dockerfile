# A CPU image for SageMaker training. This file has not been built or run on SageMaker.
# docker build -f deploy/sagemaker/Dockerfile -t harness-sagemaker .
FROM python:3.11-bookworm

# The mpi distribution starts its ranks with Open MPI, over ssh.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends libopenmpi-dev openmpi-bin openssh-server \
 && rm -rf /var/lib/apt/lists/* \
 && mkdir -p /run/sshd /root/.ssh \
 && ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519 \
 && cp /root/.ssh/id_ed25519.pub /root/.ssh/authorized_keys \
 && printf 'Host *\n  StrictHostKeyChecking no\n' >/root/.ssh/config

COPY . /opt/harness
RUN pip install --no-cache-dir '/opt/harness[s3]' mpi4py sagemaker-training \
 && python -m harness.install_horovod \
 && rm -rf /root/.cache

COPY deploy/sagemaker/entry.py /opt/ml/code/entry.py
ENV SAGEMAKER_PROGRAM=entry.py SAGEMAKER_SUBMIT_DIRECTORY=/opt/ml/code PYTHONUNBUFFERED=1
