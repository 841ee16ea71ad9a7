rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'lir_replicas_ready{job="latefleet", shard="0"}', values: 2x20}
      - {series: 'lir_replicas_ready{job="latefleet", shard="1"}', values: 1x15 0x5}
      - {series: 'lir_replicas_wanted{job="latefleet"}', values: 2x20}
      - {series: 'lir_requests_total{job="latefleet", code="OK"}', values: 0+100x20}
      - {series: 'lir_requests_total{job="latefleet", code="RESOURCE_EXHAUSTED"}', values: 0+5x20}
      - {series: 'lir_flooded{job="latefleet"}', values: 0x20}
    alert_rule_test:
      - {eval_time: 12m, alertname: LatefleetShardLost, exp_alerts: []}
      - {eval_time: 12m, alertname: LatefleetErrors, exp_alerts: []}
      - eval_time: 12m
        alertname: LatefleetReplicasShort
        exp_alerts:
          - exp_labels: {job: latefleet, shard: "1", severity: warning}
            exp_annotations: {summary: Shard 1 is short of replicas}
      - eval_time: 19m
        alertname: LatefleetShardLost
        exp_alerts:
          - exp_labels: {job: latefleet, shard: "1", severity: critical}
            exp_annotations: {summary: Shard 1 has no replica}
      - eval_time: 19m
        alertname: LatefleetOverloaded
        exp_alerts:
          - exp_labels: {job: latefleet, severity: warning}
            exp_annotations: {summary: Over 1% of calls are refused for load}
  - interval: 1m
    input_series:
      - {series: 'lir_requests_total{job="latefleet", code="OK"}', values: 0+100x10}
      - {series: 'lir_flooded{job="latefleet", process="1"}', values: 1x10}
    alert_rule_test:
      - eval_time: 9m
        alertname: LatefleetOverloaded
        exp_alerts:
          - exp_labels: {job: latefleet, severity: warning}
            exp_annotations: {summary: Over 1% of calls are refused for load}
