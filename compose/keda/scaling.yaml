# Scales the Deployments of workers.yaml. docs/operators/deployment.md says what to change.
# Each trigger asks for its query's value over its threshold, rounded up; the largest wins.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tierline-runner
spec:
  scaleTargetRef: {name: tierline-runner}
  # Never 0: runners also wake timers, take in broker submissions and keep the books.
  minReplicaCount: 1
  maxReplicaCount: 10
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: 300
          policies: [{type: Pods, value: 1, periodSeconds: 60}]
  triggers:
    - type: prometheus
      name: tasks
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        # With running tasks, or runners that just keep up would look idle.
        query: |
          sum(max by (workflow) (tierline_queued_tasks{job="tierline"}))
          + sum(max by (workflow) (tierline_running_tasks{job="tierline"}))
        # Three quarters of `runner.threads`.
        threshold: "24"
        # No figure is an error, which leaves the count as it is. By default it would be a zero.
        ignoreNullValues: "false"
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: tierline-local
spec:
  scaleTargetRef: {name: tierline-local}
  # At 0, steps go down their routes until a worker has loaded its model.
  minReplicaCount: 1
  maxReplicaCount: 8
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A new worker takes a while to load, and the queue stays long meanwhile.
        scaleUp:
          policies: [{type: Pods, value: 2, periodSeconds: 60}]
        scaleDown:
          stabilizationWindowSeconds: 600
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  triggers:
    - type: prometheus
      name: depth
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: max(tierline_queue_depth{job="tierline", tier="local"})
        # A call in hand and one waiting. Keep it below the tier's `max_queue_depth`.
        threshold: "2"
        ignoreNullValues: "false"
    # One worker while the tier is called at all. Calls to an empty pool fail at once, and so have
    # no depth; and a few brief calls can fall between scrapes.
    - type: prometheus
      name: called
      metadata:
        serverAddress: http://prometheus.monitoring:9090
        query: max(increase(tierline_calls_total{job="tierline", tier="local"}[10m])) > bool 0
        threshold: "1"
        ignoreNullValues: "false"
