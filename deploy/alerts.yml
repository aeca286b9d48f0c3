groups:
  - name: slotwise
    rules:
      # A proxy that cannot be scraped has no series, so no other rule covers it. ALERTS keeps the alert firing after the first hour.
      - alert: SlotwiseDown
        expr: up == 0 and on (job, instance) (last_over_time(slotwise_build_info[1h]) or ALERTS{alertname="SlotwiseDown"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped: it has exited, is unreachable, or has a worker that does not respond."
      - alert: SlotwiseNotReady
        expr: slotwise_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use the cluster; /readyz gives the reason."
      - alert: SlotwiseUnknownOutcomes
        expr: increase(slotwise_unknown_outcomes_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lost a connection with commands in flight, which may or may not have run."
      - alert: SlotwiseTimeouts
        expr: increase(slotwise_timeouts_total[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has commands that timed out waiting for the cluster."
      - alert: SlotwiseDroppedCommands
        expr: increase(slotwise_dropped_commands_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} dropped commands of closed clients because the cluster could not serve them."
      - alert: SlotwiseErrorRate
        expr: sum without (command) (rate(slotwise_command_errors_total[5m])) / sum without (command) (rate(slotwise_command_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} returns an error for more than 5% of commands."
      # The threshold is just above a bucket's bound. Between two bounds, interpolation would also report lower latencies.
      - alert: SlotwiseSlowCommands
        expr: histogram_quantile(0.99, sum without (command) (rate(slotwise_command_duration_seconds_bucket{command!~"b[lrz].*|xread.*|wait.*|ts.read|slotwise.top"}[5m]))) > 0.1343
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has a p99 latency above 134 ms for non-blocking commands."
      - alert: SlotwiseFunctionDrift
        expr: slotwise_function_drift > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} found a function library that differs between primaries; slotwise status names the library."
      - alert: SlotwiseACLDrift
        expr: slotwise_acl_drift > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} found an ACL user that differs between nodes; slotwise status names the user."
      - alert: SlotwiseBrokenScriptNode
        expr: slotwise_broken_script_nodes > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} found a Valkey node on which every redis.call fails; slotwise status names the node to restart."
      - alert: SlotwiseCrossSlotRefusals
        expr: rate(slotwise_cross_slot_refusals_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps rejecting commands whose keys span several slots."
      - alert: SlotwiseScriptsEvicted
        expr: increase(slotwise_registry_evictions_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} evicted scripts from its registry; raise --script-memory, or stop generating script bodies dynamically."
      - alert: SlotwiseClientsTurnedAway
        expr: increase(slotwise_clients_rejected_total[5m]) + increase(slotwise_clients_evicted_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected or disconnected clients because a limit was exceeded."
      - alert: SlotwiseMemoryLimit
        expr: increase(slotwise_memory_evictions_total[5m]) + increase(slotwise_memory_discarded_replies_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} disconnected clients or discarded replies to stay within --max-memory."
      - alert: SlotwiseDescriptorsLow
        expr: process_open_fds / process_max_fds > 0.8 and slotwise_clients
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses over 80% of its file descriptors."
