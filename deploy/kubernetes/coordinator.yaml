apiVersion: apps/v1
kind: Deployment
metadata:
  name: runtree-coordinator
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app.kubernetes.io/name: runtree, app.kubernetes.io/component: coordinator }
  template:
    metadata:
      labels: { app.kubernetes.io/name: runtree, app.kubernetes.io/component: coordinator }
    spec:
      # Covers the preStop hook, the coordinator's shutdown and its final span export.
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      volumes:
        - { name: tmp, emptyDir: {} }
      containers:
        - name: coordinator
          image: runtree
          args: [coordinator]
          envFrom:
            - configMapRef: { name: runtree }
            - secretRef: { name: runtree }
          env:
            - { name: OTEL_SERVICE_NAME, value: runtree-coordinator }
          ports:
            - { name: http, containerPort: 7420 }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
          resources:
            requests: { cpu: 100m, memory: 128Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          # The Service routes to a terminating pod until every node has seen its removal.
          lifecycle:
            preStop:
              exec: { command: [sleep, "10"] }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          # Not /readyz: that fails while RabbitMQ is unavailable, when the API still accepts runs.
          readinessProbe:
            httpGet: { path: /healthz, port: http }
---
apiVersion: v1
kind: Service
metadata:
  name: runtree
spec:
  selector: { app.kubernetes.io/name: runtree, app.kubernetes.io/component: coordinator }
  ports:
    - { name: http, port: 7420, targetPort: http }
