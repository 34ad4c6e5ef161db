# For `promtool test rules`.
rule_files: [alerts.yaml]
tests:
  - input_series:
      - {series: kubelet_rs_pod_task_panics_total, values: 0x60 1x70}
      - {series: kubeproxy_unprogrammed_services, values: 0x60 1x70}
      - {series: kubeproxy_rule_repairs_total, values: 0x60 1+1x70}
      - {series: kubeproxy_sync_proxy_rules_last_timestamp_seconds, values: 0+60x60 3600x70}
      - {series: kubeproxy_ebpf_frontends_left_out, values: 0x60 2x70}
    promql_expr_test:
      - {eval_time: 59m, expr: ALERTS}
      - eval_time: 73m
        expr: count by (alertname) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="KubeletRsPodTaskPanicked"}', value: 1}
          - {labels: '{alertname="ProxyRsServiceNotProgrammed"}', value: 1}
          - {labels: '{alertname="ProxyRsRulesKeepBeingRemoved"}', value: 1}
          - {labels: '{alertname="ProxyRsRulesAreStale"}', value: 1}
      - eval_time: 125m
        expr: count(ALERTS{alertname="ProxyRsMapsAreFull", alertstate="firing"})
        exp_samples: [{labels: "{}", value: 1}]
