groups:
  - name: moeroute
    rules:
      - alert: MoerouteDown
        expr: moeroute_healthy == 0 or (up == 0 and on (instance) last_over_time(moeroute_healthy[1h]))
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: A server is unhealthy or unreachable. Its lanes route locally, and its RPCs fail.
      - alert: MoerouteLanesFallBack
        expr: rate(moeroute_lane_fallbacks_total[5m]) > 0.01 * rate(moeroute_lane_steps_total[5m])
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Over 1% of lane steps go without the server. Check its cores, and merged lanes' sources.
      - alert: MoerouteAtAQuota
        expr: rate(moeroute_errors_total{code="RESOURCE_EXHAUSTED"}[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Calls are refused for a quota or for lack of memory.
      - alert: MoerouteInternalErrors
        expr: increase(moeroute_errors_total{code="INTERNAL"}[5m]) > 0
        for: 0m
        labels: { severity: critical }
        annotations:
          summary: Calls fail inside a device. Read the server's log.
      - alert: MoerouteCallsQueue
        expr: histogram_quantile(0.99, rate(moeroute_queue_seconds_bucket[5m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: RPCs wait over 10 ms for a device.
      - alert: MoerouteRanksImbalanced
        expr: moeroute_layer_rank_balance < 0.7 and rate(moeroute_layer_routes_total[5m]) > 1000
        for: 15m
        labels: { severity: info }
        annotations:
          summary: The mean rank has under 70% of the busiest rank's routes. Run moeroute advise.
