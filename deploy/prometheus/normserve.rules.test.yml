# Run it with: promtool test rules normserve.rules.test.yml
rule_files: [normserve.rules.yml]
tests:
  - name: A fault pages once for all replicas, and what it leaves in the window is no shift
    interval: 1m
    input_series:
      - series: normserve_drift_faults{job="normserve", instance="a", name="price", version="3"}
        values: 0x4 1x9 0x60
      - series: normserve_drift_faults{job="normserve", instance="b", name="price", version="3"}
        values: 0x4 1x9 0x60
      - series: normserve_drift_features{job="normserve", instance="a", name="price", version="3"}
        values: 0x4 2x64 0x5
    alert_rule_test:
      - {eval_time: 4m, alertname: NormserveInputFault, exp_alerts: []}
      - eval_time: 6m
        alertname: NormserveInputFault
        exp_alerts:
          - exp_labels: {severity: page, job: normserve, name: price, version: "3"}
            exp_annotations:
              summary: The pipeline into price@3 looks broken.
              description: "`normserve drift price@3` names the cause, the features and the time."
      - {eval_time: 16m, alertname: NormserveInputFault, exp_alerts: []}
      - {eval_time: 65m, alertname: NormserveInputShift, exp_alerts: []}
      - {eval_time: 65m, alertname: NormserveDriftGaugesFull, exp_alerts: []}

  - name: A fault stays firing while its gauge is absent for a moment
    interval: 1m
    input_series:
      - series: normserve_drift_faults{job="normserve", instance="a", name="price", version="3"}
        values: 1x4 stale _ 1x4
    alert_rule_test:
      - eval_time: 6m
        alertname: NormserveInputFault
        exp_alerts:
          - exp_labels: {severity: page, job: normserve, name: price, version: "3"}
            exp_annotations:
              summary: The pipeline into price@3 looks broken.
              description: "`normserve drift price@3` names the cause, the features and the time."

  - name: A shift only informs, even if its gauge has a gap
    interval: 1m
    input_series:
      - series: normserve_drift_faults{job="normserve", instance="a", name="weather", version="1"}
        values: 0x40
      - series: normserve_drift_features{job="normserve", instance="a", name="weather", version="1"}
        values: 4x20 stale 4x18
    alert_rule_test:
      - {eval_time: 35m, alertname: NormserveInputFault, exp_alerts: []}
      - eval_time: 35m
        alertname: NormserveInputShift
        exp_alerts:
          - exp_labels: {severity: info, job: normserve, name: weather, version: "1"}
            exp_annotations:
              summary: The inputs of weather@1 have moved away from its fit.
              description: If that is to stay, fit again or set a drift policy.
