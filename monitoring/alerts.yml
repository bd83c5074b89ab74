# Prometheus alert rules for servers that were started with --enable-metrics. The servers of one fleet share a `job`.
groups:
  - name: liveweights
    rules:
      - alert: WeightsDamaged
        expr: liveweights_damaged == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} answers 503, since a write in place failed. Publish the whole model."

      # Set the time above that of your longest training step.
      - alert: WeightsStale
        expr: time() - liveweights_last_change_timestamp_seconds > 3600
        labels:
          severity: warning
        annotations:
          summary: "The weights of {{ $labels.instance }} have not changed for an hour. See `liveweights history`."

      - alert: UpdatesChangeNothing
        expr: increase(liveweights_unchanged_updates_total[30m]) >= 3
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} keeps getting the weights that it serves. Does the trainer publish a stale copy?"

      - alert: BehindTheStore
        expr: liveweights_versions_behind > 0 or liveweights_adapter_versions_behind > 0 or liveweights_follower_stuck == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has been behind its store, or unable to read it, for 15 minutes. See `liveweights status`."

      - alert: MixedVersions
        expr: count by (job, role) (count by (job, role, digest) (liveweights_version_info{digest!=""})) > 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The servers of {{ $labels.job }} serve different weights. Call Publisher.level()."

      # Not every server has it at one digest and scale. Adapters without a label are loaded server by server.
      - alert: MixedAdapterVersions
        expr: >-
          max by (job, adapter) (count by (job, adapter, digest, scale) (liveweights_adapter_info{version!=""}))
          < on (job) group_left count by (job) (liveweights_serving)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The servers of {{ $labels.job }} differ in the adapter {{ $labels.adapter }}. Call Publisher.level()."
