# Requires KEDA and a Secret named runtree. See docs/deploying.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: runtree
resources: [coordinator.yaml, worker.yaml, scaling.yaml]
images:
  - name: runtree
    newName: runtree-example
configMapGenerator:
  - name: runtree
    literals:
      # Set this to the collector's URL to export traces.
      - OTEL_EXPORTER_OTLP_ENDPOINT=
