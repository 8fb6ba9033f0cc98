# Scales on runtree's backlog. RabbitMQ's queue depth does not measure demand: one message can carry
# many runs, and runs that are executing have no message.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: runtree-worker
spec:
  scaleTargetRef:
    name: runtree-worker
  # Waiting and suspended runs are not demand. One worker stays for the runs that wait in memory.
  minReplicaCount: 1
  maxReplicaCount: 20
  triggers:
    - type: metrics-api
      metadata:
        url: http://runtree.runtree.svc:7420/v1/backlog
        valueLocation: demand
        # The slot count of one worker (--slots in worker.yaml).
        targetValue: "8"
        authMode: bearer
      authenticationRef:
        name: runtree
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: runtree
spec:
  secretTargetRef:
    - { parameter: token, name: runtree, key: RUNTREE_TOKEN }
