# An image for hosts with NVIDIA GPUs. This file has not been built.
# docker build -f deploy/gpu/Dockerfile -t harness-gpu .
# docker run --gpus all --ipc host harness-gpu horovodrun -np 8 python -m harness.bert_pretrain ...

# The toolkit is needed only to compile Horovod. CUDA's libraries and NCCL come from pip.
FROM nvidia/cuda:12.8.1-devel-ubuntu24.04 AS build
RUN apt-get update \
 && apt-get install --yes --no-install-recommends libopenmpi-dev openmpi-bin python3-dev python3-venv
# .dockerignore limits this to the package's own files.
COPY . /opt/harness
RUN python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir '/opt/harness[gpu,legacy,s3]' \
 && HOROVOD_GPU_OPERATIONS=NCCL /opt/venv/bin/python -m harness.install_horovod

FROM nvidia/cuda:12.8.1-base-ubuntu24.04
# sshd and pkill are for an MPIJob's workers. The image holds no key.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      openmpi-bin openssh-client openssh-server procps python3 \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
 && mkdir -p /run/sshd
COPY deploy/gpu/ssh.conf /etc/ssh/ssh_config.d/harness.conf
COPY --from=build /opt/venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
CMD ["python", "-m", "harness.doctor"]
