# 8 ranks in each of 2 pods, under Kubeflow's MPI Operator. Set the image, the volume claim and the
# flagfile.
#
#   kubectl apply -f deploy/kubernetes/mpi-job.yaml
#
# When a worker or the launcher is pre-empted, all ranks save and exit. The launcher is then started
# again, and the job resumes from that checkpoint.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: bert
spec:
  slotsPerWorker: 8
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    # This is high because the launcher also fails each time it starts before a worker is replaced.
    backoffLimit: 50
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          terminationGracePeriodSeconds: 300
          containers:
            - name: launcher
              image: harness-gpu
              command: [horovodrun, -np, "16", --hostfile=/etc/mpi/hostfile]
              args:
                - --network-interface=eth0
                - --disable-cache
                - python
                - -m
                - harness.bert_pretrain
                - --flagfile=/shared/job.flags
    Worker:
      replicas: 2
      template:
        spec:
          # Long enough for one micro-batch and a save.
          terminationGracePeriodSeconds: 300
          containers:
            - name: worker
              image: harness-gpu
              # StrictModes is off because sshd would reject the permissions of the directory in
              # which the operator mounts the job's key.
              command: [sh, -c, "ssh-keygen -A && exec /usr/sbin/sshd -De -o StrictModes=no"]
              readinessProbe:
                tcpSocket: {port: 22}
              lifecycle:
                # Kubernetes signals only sshd, and kills the ranks once sshd has exited. So this
                # hook signals the ranks first, and waits until they have saved.
                preStop:
                  exec:
                    command:
                      - sh
                      - -c
                      - pkill -f 'harness[.]'; while pgrep -f 'harness[.]'; do sleep 1; done
              resources:
                limits: {nvidia.com/gpu: 8}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: memory, mountPath: /dev/shm}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: shared}
            - name: memory
              emptyDir: {medium: Memory}
