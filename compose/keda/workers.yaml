# Runners and a CPU pool on Kubernetes, for scaling.yaml to scale. Neither sets `replicas`, which
# each `kubectl apply` would put back. docs/operators/deployment.md lists what must exist first.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tierline-runner
spec:
  selector:
    matchLabels: {app: tierline-runner}
  template:
    metadata:
      labels: {app: tierline-runner}
    spec:
      # Longer than a step may take by default, so that a call in flight is not paid for twice.
      terminationGracePeriodSeconds: 330
      # As process 1, a worker that is still starting would ignore SIGTERM.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      # Else a Service named tierline would set TIERLINE_* variables.
      enableServiceLinks: false
      containers:
        - name: runner
          image: registry.example.com/my-project:1
          command: [tierline, worker]
          # TIERLINE_DATABASE_URL, TIERLINE_BROKER_URL and the providers' keys.
          envFrom: [{secretRef: {name: tierline}}]
          resources:
            requests: {cpu: "1", memory: 512Mi}
          # No liveness probe: it would kill every runner, with its answers, while Postgres is away.
          readinessProbe:
            exec: {command: [python, /opt/healthcheck.py, runner]}
            periodSeconds: 15
            timeoutSeconds: 10
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tierline-local
spec:
  selector:
    matchLabels: {app: tierline-local}
  # A rollout never empties the pool.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: tierline-local}
    spec:
      terminationGracePeriodSeconds: 330
      shareProcessNamespace: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: model-worker
          image: registry.example.com/my-project:1
          command: [tierline, worker, --tier, local]
          env:
            - name: TIERLINE_BROKER_URL
              valueFrom:
                secretKeyRef: {name: tierline, key: TIERLINE_BROKER_URL}
          # As many cores as the tier's `threads`, and memory to suit its model.
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          readinessProbe:
            exec: {command: [python, /opt/healthcheck.py, tier, local]}
            periodSeconds: 15
            timeoutSeconds: 10
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
