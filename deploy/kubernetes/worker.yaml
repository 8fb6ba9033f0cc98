apiVersion: apps/v1
kind: Deployment
metadata:
  name: runtree-worker
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: runtree, app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/name: runtree, app.kubernetes.io/component: worker }
    spec:
      # Covers runtree's shutdown timeout (`grace`, 25 s) and its final span export.
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      volumes:
        - { name: tmp, emptyDir: {} }
      containers:
        - name: worker
          image: runtree
          args: [worker, --slots, "8"]
          envFrom:
            - configMapRef: { name: runtree }
            - secretRef: { name: runtree }
          env:
            - { name: OTEL_SERVICE_NAME, value: runtree-worker }
          ports:
            - { name: http, containerPort: 7420 }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
          resources:
            requests: { cpu: 500m, memory: 128Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 3
