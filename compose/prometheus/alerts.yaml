# Every API replica reports the whole deployment, so replicas are merged with `max`, never `sum`.
groups:
  - name: tierline
    rules:
      # What the alerts compare with. Each is absent until enough traffic stands behind it.
      # The tier `other` mixes many models, and so has no usual speed.
      - record: tier:tierline_first_token_seconds:usual
        expr: |
          max by (job, tier) (increase(tierline_first_token_seconds_sum{tier!="other"}[1d] offset 30m))
          / (max by (job, tier) (increase(tierline_first_token_seconds_count[1d] offset 30m)) >= 100)
      - record: tier:tierline_tokens_per_second:usual
        expr: |
          (max by (job, tier) (increase(tierline_decode_tokens_total{tier!="other"}[1d] offset 30m)) >= 5000)
          / max by (job, tier) (increase(tierline_decode_seconds_total[1d] offset 30m))
      - record: workflow:tierline_resolved:usual
        expr: |
          max by (job, workflow) (increase(tierline_outcomes_total{outcome="resolved"}[7d] offset 3h))
          / (sum by (job, workflow) (
              max by (job, workflow, outcome) (increase(tierline_outcomes_total[7d] offset 3h))) >= 200)
      - record: workflow:tierline_outcomes:increase3h
        expr: |
          sum by (job, workflow) (max by (job, workflow, outcome) (increase(tierline_outcomes_total[3h])))
      - record: workflow:tierline_rework:usual
        expr: |
          max by (job, workflow) (increase(tierline_reworked_tasks_total[7d] offset 1d))
          / (max by (job, workflow) (
              increase(tierline_tasks_ended_total{state="completed"}[7d] offset 1d)) >= 200)
      - record: tier:tierline_schema_errors:usual
        expr: |
          max by (job, tier) (increase(tierline_schema_errors_total[1d] offset 30m))
          / (sum by (job, tier) (max by (job, tier, state) (
              increase(tierline_calls_total{state=~"accepted|rejected"}[1d] offset 30m))) >= 100)

      - alert: TierlineFirstTokenDoubled
        # The window is shorter than `for`, so that one very slow call cannot fire it.
        expr: |
          max by (job, tier) (increase(tierline_first_token_seconds_sum[10m]))
          / (max by (job, tier) (increase(tierline_first_token_seconds_count[10m])) >= 20)
          > 0.1 >= 2 * tier:tierline_first_token_seconds:usual
        for: 12m
        labels: {severity: warning}
        annotations:
          summary: The first token of {{ $labels.tier }} takes at least twice as long as usual.
          runbook_url: docs/operators/monitoring.md#tierlinefirsttokendoubled

      - alert: TierlineTokensPerSecondFell
        expr: |
          max by (job, tier) (increase(tierline_decode_tokens_total[10m]))
          / (max by (job, tier) (increase(tierline_decode_seconds_total[10m])) >= 30)
          < 0.7 * tier:tierline_tokens_per_second:usual
        for: 12m
        labels: {severity: warning}
        annotations:
          summary: Calls to {{ $labels.tier }} decode at under 70% of their usual speed.
          runbook_url: docs/operators/monitoring.md#tierlinetokenspersecondfell

      - alert: TierlineWorkerCrashLooping
        # Starts that keep coming. A deployment's come together, however many there are.
        expr: |
          max by (job, tier) (increase(tierline_model_worker_starts_total[7m])) > 0
          or max by (job) (increase(tierline_runner_starts_total[7m])) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: >-
            A {{ with $labels.tier }}model worker of {{ . }}{{ else }}runner{{ end }} keeps restarting.
          runbook_url: docs/operators/monitoring.md#tierlineworkercrashlooping

      - alert: TierlineQualityFell
        # 1.5 / sqrt(n) is at least three standard errors of a share of n.
        expr: |
          workflow:tierline_resolved:usual
          - max by (job, workflow) (increase(tierline_outcomes_total{outcome="resolved"}[3h]))
            / (workflow:tierline_outcomes:increase3h >= 30)
          > 0.1 > 1.5 / sqrt(workflow:tierline_outcomes:increase3h)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A much smaller share of {{ $labels.workflow }} is resolved than usual.
          runbook_url: docs/operators/monitoring.md#tierlinequalityfell

      - alert: TierlineQualityAlertRaised
        # Tierline has tested the evidence already, so there is no `for`. Replicas are merged first:
        # one that starts after the alert never sees the counter rise.
        expr: |
          max by (job, cause) (tierline_quality_alerts_total)
          > min by (job, cause) (min_over_time(tierline_quality_alerts_total[1h]))
        labels: {severity: warning}
        annotations:
          summary: Tierline raised a quality alert, with the cause {{ $labels.cause }}.
          runbook_url: docs/operators/monitoring.md#tierlinequalityalertraised

      - alert: TierlineReworkRose
        # By the day, since a help desk's news often comes in one daily batch.
        expr: |
          (max by (job, workflow) (increase(tierline_reworked_tasks_total[1d])) >= 10)
          / (max by (job, workflow) (increase(tierline_tasks_ended_total{state="completed"}[1d])) >= 50)
          > 0.05 > 2 * workflow:tierline_rework:usual
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: People rework over twice their usual share of {{ $labels.workflow }}.
          runbook_url: docs/operators/monitoring.md#tierlinereworkrose

      - alert: TierlineSchemaErrorsRose
        expr: |
          (max by (job, tier) (increase(tierline_schema_errors_total[15m])) >= 10)
          / sum by (job, tier) (max by (job, tier, state) (
              increase(tierline_calls_total{state=~"accepted|rejected"}[15m])))
          > 0.05
          unless
          max by (job, tier) (increase(tierline_schema_errors_total[15m]))
          / sum by (job, tier) (max by (job, tier, state) (
              increase(tierline_calls_total{state=~"accepted|rejected"}[15m])))
          <= 2 * tier:tierline_schema_errors:usual
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Many more of the answers of {{ $labels.tier }} miss their schema than usual.
          runbook_url: docs/operators/monitoring.md#tierlineschemaerrorsrose

      - alert: TierlineLatencyTargetMissed
        expr: |
          (max by (job, workflow) (increase(tierline_latency_breached_tasks_total[1h])) >= 5)
          > max by (job, workflow) (increase(tierline_latency_allowed_breaches_total[1h]))
          and max by (job, workflow) (increase(tierline_latency_budgeted_tasks_total[1h])) >= 20
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: More tasks of {{ $labels.workflow }} break their latency budget than its target allows.
          runbook_url: docs/operators/monitoring.md#tierlinelatencytargetmissed

      - alert: TierlineCapNearlyUsed
        expr: |
          max by (job, tenant, feature, workflow, per, overflow) (
            (tierline_budget_spent_usd + tierline_budget_doubtful_usd or tierline_budget_spent_usd)
            / (tierline_budget_limit_usd > 0)) >= 0.9
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A cap for this {{ $labels.per }} is at least 90% spent.
          runbook_url: docs/operators/monitoring.md#tierlinecapnearlyused

      - alert: TierlineNoRunner
        # A team that only sends traces has no runner, and needs none.
        expr: max by (job) (tierline_runners) == 0 and max by (job) (tierline_queued_tasks) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No runner is alive, so no task runs.
          runbook_url: docs/operators/monitoring.md#tierlinenorunner

      - alert: TierlineNoModelWorker
        expr: max by (job, tier) (tierline_model_workers) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No model worker serves {{ $labels.tier }}.
          runbook_url: docs/operators/monitoring.md#tierlinenomodelworker

      - alert: TierlineTierFailing
        # A tier stays marked until a call succeeds, which on an idle one may be never.
        expr: |
          max by (job, tier) (tierline_tier_failing) == 1
          and max by (job, tier) (increase(tierline_calls_total{state="failed"}[10m])) >= 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Every call to {{ $labels.tier }} fails.
          runbook_url: docs/operators/monitoring.md#tierlinetierfailing

      - alert: TierlineBacklogStuck
        expr: |
          max by (job, exporter) (min_over_time(tierline_export_backlog[10m])) > 5000
          or max by (job, webhook) (min_over_time(tierline_webhook_backlog[10m])) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: What is sent to {{ $labels.exporter }}{{ $labels.webhook }} piles up.
          runbook_url: docs/operators/monitoring.md#tierlinebacklogstuck

      - alert: TierlineMetricsUnreadable
        expr: |
          max by (job, source) (tierline_source_up) == 0
          or max by (job) (up{job=~"tierline.*"}) == 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Metrics cannot be read from {{ or $labels.source "any API" }}, so other alerts are blind.
          runbook_url: docs/operators/monitoring.md#tierlinemetricsunreadable
