# The receivers are empty, so alerts show only on Alertmanager's own page. Add your pager, chat and dead man's switch.
route:
  receiver: chat
  # One notification for each incident. fabricscope has already folded the victims in, so there is little to wait for.
  group_by: [alertname, incident]
  group_wait: 5s
  group_interval: 1m
  routes:
    - matchers: [alertname = FabricscopeHeartbeat]
      receiver: dead-mans-switch
      repeat_interval: 1m
    - matchers: [severity = page]
      receiver: pager

inhibit_rules:
  # An incident that gets worse fires a second alert, which takes over from the first.
  - source_matchers: [alertname = FabricIncident, severity = page]
    target_matchers: [alertname = FabricIncident, severity != page]
    equal: [incident]

receivers:
  - name: pager
  - name: chat
  - name: dead-mans-switch
