# Prometheus rules for a hub's controller. Each keeps the label `job`, so that one Prometheus can
# watch several hubs. The label `namespace` is the Bundle's only if the scrape honours labels.
groups:
  - name: flotil-controller
    rules:
      - alert: FlotilNoLeader
        expr: sum by (job) (flotil_leader) == 0 or absent(flotil_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No flotil controller leads, so no new revision is rolled out.
          description: Check that a replica runs, is scraped and can reach the hub's API server.
      - alert: FlotilLeaseLost
        expr: increase(flotil_lease_losses_total[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The replica {{ $labels.instance }} keeps losing its Lease.
          description: Its work stops each time. Check its connection to the hub's API server.
      - alert: FlotilRepairsDelayed
        expr: max by (job, instance) (flotil_queue_oldest_seconds{priority="repair"}) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Repairs and rollbacks wait for a worker on {{ $labels.instance }}.
          description: Give the replica more CPU, or add replicas.
      - alert: FlotilBacklog
        expr: max by (job, instance) (flotil_queue_oldest_seconds{priority="change"}) > 300
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Changes wait over five minutes for a worker on {{ $labels.instance }}.
          description: Give the replica more CPU or workers, or add replicas.
      - alert: FlotilNotificationsFailing
        expr: sum by (job) (increase(flotil_notifications_total{result="failed"}[15m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Notifications cannot be sent.
          description: The Events with the reason NotifyFailed name the destinations.
  - name: flotil-rollouts
    rules:
      - alert: FlotilClusterUnreachable
        expr: max by (job, cluster) (flotil_cluster_unreachable) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The cluster {{ $labels.cluster }} does not answer.
          description: It gets no changes and no repairs. Run `flotil clusters --hub` for the cause.
      - alert: FlotilBundleStalled
        expr: >-
          max by (job, namespace, bundle) (flotil_rollout_stalled) == 1
          unless max by (job, namespace, bundle) (flotil_rollout_state{state=~"RolledBack|Paused"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Bundle {{ $labels.namespace }}/{{ $labels.bundle }} is stalled.
          description: Its Ready condition gives the cause.
      - alert: FlotilBundleHeld
        expr: max by (job, namespace, bundle) (flotil_rollout_held) == 1
        for: 4h
        labels: {severity: info}
        annotations:
          summary: The Bundle {{ $labels.namespace }}/{{ $labels.bundle }} is still rolled back.
          description: Push a fix, or run `flotil resume`.
      - alert: FlotilDriftRecurring
        expr: sum by (job, namespace, bundle, cluster) (increase(flotil_drift_repairs_total[15m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Something keeps changing {{ $labels.namespace }}/{{ $labels.bundle }} on {{ $labels.cluster }}.
          description: Stop the other writer, or add its fields to ignorePaths.
