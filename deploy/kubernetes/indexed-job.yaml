# One rank in each of 8 pods, with no operator. Set the image, the volume claim and the flagfile.
#
#   kubectl apply -f deploy/kubernetes/indexed-job.yaml
#
# When a pod is pre-empted, all ranks save and exit. Their replacements resume from that checkpoint.
apiVersion: v1
kind: Service
metadata:
  name: bert
spec:
  # A headless Service gives each pod a DNS name, such as bert-0.bert.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: bert
---
apiVersion: batch/v1
kind: Job
metadata:
  name: bert
spec:
  completionMode: Indexed
  completions: 8
  parallelism: 8
  # One crash fails all 8 pods, so this limit allows ten crashes.
  backoffLimit: 80
  # A new rank 0 must not start while the old one is still saving.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      # When any rank gets SIGTERM, all ranks save a checkpoint and exit with 143.
      - action: Ignore
        onExitCodes: {operator: In, values: [143]}
      # Exit status 2 means a bad flag or input file, which a restart cannot fix.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      subdomain: bert
      restartPolicy: Never
      # Long enough for one micro-batch and a save.
      terminationGracePeriodSeconds: 300
      # As process 1, Python would ignore a SIGTERM that comes before training has begun.
      shareProcessNamespace: true
      containers:
        - name: rank
          image: harness-gpu
          command: [python, -m, harness.bert_pretrain, --flagfile=/shared/job.flags]
          env:
            # The rank is JOB_COMPLETION_INDEX, which Kubernetes sets.
            - {name: WORLD_SIZE, value: "8"}
            - {name: MASTER_ADDR, value: bert-0.bert}
            - {name: MASTER_PORT, value: "29500"}
            # Only the pods of this Job may join it.
            - name: HARNESS_JOB_SECRET
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: memory, mountPath: /dev/shm}
      volumes:
        - name: shared
          persistentVolumeClaim: {claimName: shared}
        - name: memory
          emptyDir: {medium: Memory}
