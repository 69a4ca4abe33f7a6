# Alerts on drift. List this file under `rule_files`, and route by the label `severity`.
# All replicas of one store give the same gauges, so each rule takes their maximum.
# The gauges are absent for a moment after a restart, and while the store is away. Taking their
# last value keeps an alert from resolving then, and from firing a second time.
groups:
  - name: normserve-drift
    rules:
      - alert: NormserveInputFault
        expr: max by (job, name, version) (last_over_time(normserve_drift_faults[5m])) > 0
        for: 1m
        labels:
          severity: page
        annotations:
          summary: "The pipeline into {{ $labels.name }}@{{ $labels.version }} looks broken."
          description: "`normserve drift {{ $labels.name }}@{{ $labels.version }}` names the cause, the features and the time."

      # The world has changed, as it does with the seasons. Nobody has to get up for that.
      - alert: NormserveInputShift
        expr: |
          max by (job, name, version) (last_over_time(normserve_drift_features[5m])) > 0
          unless max by (job, name, version) (max_over_time(normserve_drift_faults[1h])) > 0
        for: 30m
        labels:
          severity: info
        annotations:
          summary: "The inputs of {{ $labels.name }}@{{ $labels.version }} have moved away from its fit."
          description: "If that is to stay, fit again or set a drift policy."

      - alert: NormserveDriftGaugesFull
        expr: max by (job) (last_over_time(normserve_drift_omitted_versions[5m])) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Some versions in use have no gauges, so a fault may go unseen."
          description: "Run `normserve drift REF --faults-only` on a schedule for those that matter."
