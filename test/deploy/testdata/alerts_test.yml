# For `promtool test rules`. Each test has instances that fire, and similar ones that must not.
rule_files: [../../../deploy/alerts.yml]
tests:
  - name: SlotwiseDown
    interval: 1m
    input_series:
      - {series: 'up{instance="faulty"}', values: 1x4 0x80 1x5}
      - {series: 'slotwise_build_info{instance="faulty"}', values: 1x4 stale _x80 1x5}
      - {series: 'up{instance="restarted"}', values: 1x4 0 1x90}
      - {series: 'slotwise_build_info{instance="restarted"}', values: 1x4 stale 1x90}
      - {series: 'up{instance="other-program"}', values: 1x4 0x90}
    alert_rule_test:
      - {alertname: SlotwiseDown, eval_time: 6m}
      - alertname: SlotwiseDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: critical}
            exp_annotations: {summary: "faulty cannot be scraped: it has exited, is unreachable, or has a worker that does not respond."}
      - alertname: SlotwiseDown
        eval_time: 80m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: critical}
            exp_annotations: {summary: "faulty cannot be scraped: it has exited, is unreachable, or has a worker that does not respond."}
      - {alertname: SlotwiseDown, eval_time: 87m}
  - name: SlotwiseNotReady
    interval: 1m
    input_series:
      - {series: 'slotwise_ready{instance="faulty"}', values: 1x4 0x9 1x5}
      - {series: 'slotwise_ready{instance="transient"}', values: 1x4 0 1x15}
    alert_rule_test:
      - {alertname: SlotwiseNotReady, eval_time: 6m}
      - alertname: SlotwiseNotReady
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: critical}
            exp_annotations: {summary: "faulty cannot use the cluster; /readyz gives the reason."}
      - {alertname: SlotwiseNotReady, eval_time: 15m}
  - name: SlotwiseUnknownOutcomes
    interval: 1m
    input_series:
      - {series: 'slotwise_unknown_outcomes_total{instance="faulty"}', values: 0x4 1x20}
      - {series: 'slotwise_unknown_outcomes_total{instance="restarted"}', values: 7x4 0x20}
    alert_rule_test:
      - {alertname: SlotwiseUnknownOutcomes, eval_time: 4m}
      - alertname: SlotwiseUnknownOutcomes
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty lost a connection with commands in flight, which may or may not have run."}
      - {alertname: SlotwiseUnknownOutcomes, eval_time: 11m}
  - name: SlotwiseTimeouts
    interval: 1m
    input_series:
      - {series: 'slotwise_timeouts_total{instance="faulty"}', values: 0x4 1x20}
      - {series: 'slotwise_timeouts_total{instance="restarted"}', values: 7x4 0x20}
    alert_rule_test:
      - {alertname: SlotwiseTimeouts, eval_time: 4m}
      - alertname: SlotwiseTimeouts
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: critical}
            exp_annotations: {summary: "faulty has commands that timed out waiting for the cluster."}
      - {alertname: SlotwiseTimeouts, eval_time: 11m}
  - name: SlotwiseDroppedCommands
    interval: 1m
    input_series:
      - {series: 'slotwise_dropped_commands_total{instance="faulty"}', values: 0x4 1x20}
      - {series: 'slotwise_dropped_commands_total{instance="restarted"}', values: 7x4 0x20}
    alert_rule_test:
      - {alertname: SlotwiseDroppedCommands, eval_time: 4m}
      - alertname: SlotwiseDroppedCommands
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty dropped commands of closed clients because the cluster could not serve them."}
      - {alertname: SlotwiseDroppedCommands, eval_time: 11m}
  - name: SlotwiseErrorRate
    interval: 1m
    input_series:
      - {series: 'slotwise_command_requests_total{instance="faulty", command="get"}', values: 0+100x20}
      - {series: 'slotwise_command_errors_total{instance="faulty", command="get"}', values: 0+6x20}
      # Every SET fails, but that is only 4% of all commands.
      - {series: 'slotwise_command_requests_total{instance="healthy", command="get"}', values: 0+96x20}
      - {series: 'slotwise_command_errors_total{instance="healthy", command="get"}', values: 0x20}
      - {series: 'slotwise_command_requests_total{instance="healthy", command="set"}', values: 0+4x20}
      - {series: 'slotwise_command_errors_total{instance="healthy", command="set"}', values: 0+4x20}
      - {series: 'slotwise_command_requests_total{instance="idle", command="get"}', values: 9x20}
      - {series: 'slotwise_command_errors_total{instance="idle", command="get"}', values: 9x20}
    alert_rule_test:
      - {alertname: SlotwiseErrorRate, eval_time: 10m}
      - alertname: SlotwiseErrorRate
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty returns an error for more than 5% of commands."}
  - name: SlotwiseSlowCommands
    interval: 1m
    input_series:
      - {series: 'slotwise_command_duration_seconds_bucket{instance="faulty", command="get", le="0.067108864"}', values: 0+98x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="faulty", command="get", le="0.134217728"}', values: 0+98x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="faulty", command="get", le="0.268435456"}', values: 0+100x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="faulty", command="get", le="+Inf"}', values: 0+100x20}
      # Every command takes 70 ms, for which interpolation within the bucket gives a p99 of 134 ms.
      - {series: 'slotwise_command_duration_seconds_bucket{instance="healthy", command="get", le="0.067108864"}', values: 0+0x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="healthy", command="get", le="0.134217728"}', values: 0+100x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="healthy", command="get", le="0.268435456"}', values: 0+100x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="healthy", command="get", le="+Inf"}', values: 0+100x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="blpop", le="0.268435456"}', values: 0+0x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="blpop", le="+Inf"}', values: 0+100x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="brpoplpush", le="0.268435456"}', values: 0+0x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="brpoplpush", le="+Inf"}', values: 0+100x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="bzmpop", le="0.268435456"}', values: 0+0x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="bzmpop", le="+Inf"}', values: 0+100x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="xreadgroup", le="0.268435456"}', values: 0+0x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="xreadgroup", le="+Inf"}', values: 0+100x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="waitaof", le="0.268435456"}', values: 0+0x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="waitaof", le="+Inf"}', values: 0+100x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="ts.read", le="0.268435456"}', values: 0+0x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="ts.read", le="+Inf"}', values: 0+100x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="slotwise|top", le="0.268435456"}', values: 0+0x20}
      - {series: 'slotwise_command_duration_seconds_bucket{instance="blocked", command="slotwise|top", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: SlotwiseSlowCommands, eval_time: 10m}
      - alertname: SlotwiseSlowCommands
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty has a p99 latency above 134 ms for non-blocking commands."}
  - name: SlotwiseFunctionDrift
    interval: 1m
    input_series:
      - {series: 'slotwise_function_drift{instance="faulty"}', values: 0x4 1x9 0x5}
      - {series: 'slotwise_function_drift{instance="transient"}', values: 0x4 1 0x15}
    alert_rule_test:
      - {alertname: SlotwiseFunctionDrift, eval_time: 9m}
      - alertname: SlotwiseFunctionDrift
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty found a function library that differs between primaries; slotwise status names the library."}
      - {alertname: SlotwiseFunctionDrift, eval_time: 15m}
  - name: SlotwiseACLDrift
    interval: 1m
    input_series:
      - {series: 'slotwise_acl_drift{instance="faulty"}', values: 0x4 1x9 0x5}
      - {series: 'slotwise_acl_drift{instance="transient"}', values: 0x4 1 0x15}
    alert_rule_test:
      - {alertname: SlotwiseACLDrift, eval_time: 5m}
      - alertname: SlotwiseACLDrift
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: critical}
            exp_annotations: {summary: "faulty found an ACL user that differs between nodes; slotwise status names the user."}
      - {alertname: SlotwiseACLDrift, eval_time: 15m}
  - name: SlotwiseBrokenScriptNode
    interval: 1m
    input_series:
      - {series: 'slotwise_broken_script_nodes{instance="faulty"}', values: 0x4 1x9 0x5}
      - {series: 'slotwise_broken_script_nodes{instance="healthy"}', values: 0x20}
    alert_rule_test:
      - {alertname: SlotwiseBrokenScriptNode, eval_time: 4m}
      - alertname: SlotwiseBrokenScriptNode
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: critical}
            exp_annotations: {summary: "faulty found a Valkey node on which every redis.call fails; slotwise status names the node to restart."}
      - {alertname: SlotwiseBrokenScriptNode, eval_time: 15m}
  - name: SlotwiseCrossSlotRefusals
    interval: 1m
    input_series:
      - {series: 'slotwise_cross_slot_refusals_total{instance="faulty"}', values: 0+1x20}
      - {series: 'slotwise_cross_slot_refusals_total{instance="transient"}', values: 0 50x20}
    alert_rule_test:
      - {alertname: SlotwiseCrossSlotRefusals, eval_time: 10m}
      - alertname: SlotwiseCrossSlotRefusals
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty keeps rejecting commands whose keys span several slots."}
  - name: SlotwiseScriptsEvicted
    interval: 1m
    input_series:
      - {series: 'slotwise_registry_evictions_total{instance="faulty"}', values: 0x4 1x20}
      - {series: 'slotwise_registry_evictions_total{instance="restarted"}', values: 7x4 0x20}
    alert_rule_test:
      - {alertname: SlotwiseScriptsEvicted, eval_time: 4m}
      - alertname: SlotwiseScriptsEvicted
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty evicted scripts from its registry; raise --script-memory, or stop generating script bodies dynamically."}
      - {alertname: SlotwiseScriptsEvicted, eval_time: 21m}
  - name: SlotwiseClientsTurnedAway
    interval: 1m
    input_series:
      - {series: 'slotwise_clients_rejected_total{instance="rejecting"}', values: 0x4 1x20}
      - {series: 'slotwise_clients_evicted_total{instance="rejecting"}', values: 0x25}
      - {series: 'slotwise_clients_rejected_total{instance="evicting"}', values: 0x25}
      - {series: 'slotwise_clients_evicted_total{instance="evicting"}', values: 0x4 1x20}
      - {series: 'slotwise_clients_rejected_total{instance="restarted"}', values: 7x4 0x20}
      - {series: 'slotwise_clients_evicted_total{instance="restarted"}', values: 7x4 0x20}
    alert_rule_test:
      - {alertname: SlotwiseClientsTurnedAway, eval_time: 4m}
      - alertname: SlotwiseClientsTurnedAway
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: rejecting, severity: warning}
            exp_annotations: {summary: "rejecting rejected or disconnected clients because a limit was exceeded."}
          - exp_labels: {instance: evicting, severity: warning}
            exp_annotations: {summary: "evicting rejected or disconnected clients because a limit was exceeded."}
      - {alertname: SlotwiseClientsTurnedAway, eval_time: 11m}
  - name: SlotwiseMemoryLimit
    interval: 1m
    input_series:
      - {series: 'slotwise_memory_evictions_total{instance="evicting"}', values: 0x4 1x20}
      - {series: 'slotwise_memory_discarded_replies_total{instance="evicting"}', values: 0x25}
      - {series: 'slotwise_memory_evictions_total{instance="discarding"}', values: 0x25}
      - {series: 'slotwise_memory_discarded_replies_total{instance="discarding"}', values: 0x4 1x20}
      - {series: 'slotwise_memory_evictions_total{instance="restarted"}', values: 7x4 0x20}
      - {series: 'slotwise_memory_discarded_replies_total{instance="restarted"}', values: 7x4 0x20}
    alert_rule_test:
      - {alertname: SlotwiseMemoryLimit, eval_time: 4m}
      - alertname: SlotwiseMemoryLimit
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: evicting, severity: warning}
            exp_annotations: {summary: "evicting disconnected clients or discarded replies to stay within --max-memory."}
          - exp_labels: {instance: discarding, severity: warning}
            exp_annotations: {summary: "discarding disconnected clients or discarded replies to stay within --max-memory."}
      - {alertname: SlotwiseMemoryLimit, eval_time: 11m}
  - name: SlotwiseDescriptorsLow
    interval: 1m
    input_series:
      - {series: 'process_open_fds{instance="faulty"}', values: 81x10}
      - {series: 'process_max_fds{instance="faulty"}', values: 100x10}
      - {series: 'slotwise_clients{instance="faulty"}', values: 50x10}
      - {series: 'process_open_fds{instance="healthy"}', values: 80x10}
      - {series: 'process_max_fds{instance="healthy"}', values: 100x10}
      - {series: 'slotwise_clients{instance="healthy"}', values: 50x10}
      - {series: 'process_open_fds{instance="other-program"}', values: 99x10}
      - {series: 'process_max_fds{instance="other-program"}', values: 100x10}
    alert_rule_test:
      - {alertname: SlotwiseDescriptorsLow, eval_time: 4m}
      - alertname: SlotwiseDescriptorsLow
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: faulty, severity: warning}
            exp_annotations: {summary: "faulty uses over 80% of its file descriptors."}
