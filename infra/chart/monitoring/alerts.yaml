# These rules expect a scrape job named latefleet. docs/runbook.md says what to do about each alert.
groups:
  - name: latefleet
    rules:
      - alert: LatefleetCoordinatorDown
        expr: up{job="latefleet"} == 0 or lir_process_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer"}
      - alert: LatefleetShardLost
        expr: lir_replicas_ready == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "Shard {{ $labels.shard }} has no replica"}
      - alert: LatefleetReplicasShort
        expr: lir_replicas_ready < ignoring (shard) group_left lir_replicas_wanted
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Shard {{ $labels.shard }} is short of replicas"}
      - alert: LatefleetIndexStale
        expr: lir_index_stale == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} serves an old generation"}
      - alert: LatefleetErrors
        expr: >-
          sum by (job) (rate(lir_requests_total{code=~"INTERNAL|UNAVAILABLE|DATA_LOSS"}[5m]))
          / sum by (job) (rate(lir_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of calls fail}
      - alert: LatefleetOverloaded
        expr: >-
          sum by (job) (rate(lir_requests_total{code="RESOURCE_EXHAUSTED"}[5m]))
          / sum by (job) (rate(lir_requests_total[5m])) > 0.01
          or max by (job) (lir_flooded) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: Over 1% of calls are refused for load}
      - alert: LatefleetSlow
        expr: >-
          histogram_quantile(0.95,
          sum by (job, le) (rate(lir_latency_ms_bucket{stage="total", shard="all"}[5m]))) > 250
        for: 10m
        labels: {severity: warning}
        annotations: {summary: The 95th percentile of searches is over 250 ms}
