# For promtool: each alert fires on its own fault, and none on a server that is well.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{instance="well"}', values: 1+0x30 }
      - { series: 'moeroute_healthy{instance="well"}', values: 1+0x30 }
      - { series: 'moeroute_lane_steps_total{instance="well"}', values: 0+60000x30 }
      - { series: 'moeroute_lane_fallbacks_total{instance="well"}', values: 0+1x30 }
      - { series: 'moeroute_errors_total{instance="well",code="INTERNAL"}', values: 0+0x30 }
      - { series: 'moeroute_layer_rank_balance{instance="well"}', values: 0.5+0x30 }
      - { series: 'moeroute_layer_routes_total{instance="well"}', values: 0+8x30 }
      - { series: 'up{instance="another program"}', values: 0+0x30 }
      - { series: 'up{instance="gone"}', values: 1 0+0x30 }
      - { series: 'moeroute_healthy{instance="gone"}', values: 1 stale }
      - { series: 'moeroute_lane_steps_total{instance="ill"}', values: 0+60000x30 }
      - { series: 'moeroute_lane_fallbacks_total{instance="ill"}', values: 0+6000x30 }
      - { series: 'moeroute_errors_total{instance="ill",code="INTERNAL"}', values: 0+1x30 }
      - { series: 'moeroute_errors_total{instance="ill",code="RESOURCE_EXHAUSTED"}', values: 0+1x30 }
      - { series: 'moeroute_queue_seconds_bucket{instance="ill",le="0.1"}', values: 0+9x30 }
      - { series: 'moeroute_queue_seconds_bucket{instance="ill",le="+Inf"}', values: 0+9x30 }
      - { series: 'moeroute_layer_rank_balance{instance="ill"}', values: 0.5+0x30 }
      - { series: 'moeroute_layer_routes_total{instance="ill"}', values: 0+600000x30 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="MoerouteDown",instance="gone"}', value: 1 }
          - { labels: '{alertname="MoerouteLanesFallBack",instance="ill"}', value: 1 }
          - { labels: '{alertname="MoerouteAtAQuota",instance="ill"}', value: 1 }
          - { labels: '{alertname="MoerouteInternalErrors",instance="ill"}', value: 1 }
          - { labels: '{alertname="MoerouteCallsQueue",instance="ill"}', value: 1 }
          - { labels: '{alertname="MoerouteRanksImbalanced",instance="ill"}', value: 1 }
