# gnmic, streaming switch counters into Kafka for fabricscope:  gnmic --config gnmic.yaml subscribe
#
# Name each target as the topology names that switch, and keep the subscriptions of its vendor. A switch refuses a
# whole subscription for one path that it lacks, which is why they are separate. See docs/connect.md.

username: ${GNMI_USERNAME}
password: ${GNMI_PASSWORD}
tls-ca: ca.pem

targets:
  leaf1:
    address: 192.0.2.1:6030
    subscriptions: [ports, queues, lldp, arista-pfc]
  leaf2:
    address: 192.0.2.2:9339
    subscriptions: [ports, queues, lldp, cumulus-pfc]
  leaf3:
    address: 192.0.2.3:32767
    subscriptions: [ports, queues, lldp, juniper-pfc]
  leaf4:
    address: 192.0.2.4:57400
    subscriptions: [srlinux]
  leaf5:
    address: 192.0.2.5:8080
    subscriptions: [sonic-ports, sonic-queues]

subscriptions:
  ports:
    paths:
      - /interfaces/interface/state/counters
      - /interfaces/interface/state/oper-status
      - /interfaces/interface/ethernet/state/port-speed
    stream-mode: sample
    sample-interval: 5s
    encoding: proto
  queues:
    paths:
      - /qos/interfaces/interface/output/queues/queue/state
    stream-mode: sample
    sample-interval: 5s
    encoding: proto
  lldp:
    paths:
      - /lldp/interfaces/interface/neighbors/neighbor/state
    stream-mode: sample
    sample-interval: 5m
    encoding: proto
  arista-pfc:
    paths:
      - /interfaces/interface/ethernet/pfc
    stream-mode: sample
    sample-interval: 5s
    encoding: proto
  cumulus-pfc:
    paths:
      - /qos/interfaces/interface/switch-priority/state
    stream-mode: sample
    sample-interval: 5s
    encoding: proto
  juniper-pfc:
    paths:
      - /interfaces/interface/ethernet/state/counters
    stream-mode: sample
    sample-interval: 5s
    encoding: proto
  srlinux:
    paths:
      - /interface/statistics
      - /interface/oper-state
      - /qos/interfaces/interface/pfc/statistics
      - /qos/interfaces/interface/output/queues/queue/queue-statistics/aggregate-statistics
    stream-mode: sample
    sample-interval: 5s
    encoding: json_ietf
  sonic-ports:
    target: COUNTERS_DB
    paths:
      - COUNTERS/Ethernet*
    stream-mode: sample
    sample-interval: 5s
    encoding: json_ietf
  # SONiC polls its queues every 10 s by default. Sampling faster gives repeats and then a jump.
  sonic-queues:
    target: COUNTERS_DB
    paths:
      - COUNTERS/Ethernet*/Queues
    stream-mode: sample
    sample-interval: 10s
    encoding: json_ietf

outputs:
  kafka:
    type: kafka
    address: localhost:9092
    topic: telemetry
    format: event
    # Without a key, one counter's samples are spread over the partitions and arrive out of order.
    insert-key: true
