# gnmic, streaming switch counters into Kafka for fabricscope:  gnmic --config gnmic.yaml subscribe
#
# Name each target as the topology names that switch, and keep the subscriptions of its vendor. A switch refuses a
# whole subscription for one path that it lacks, which is why they are separate. See docs/streaming.md.
#
# For SONiC, first fill in each {port}:  python gnmic_sonic.py gnmic.yaml */config_db.json > site.yaml

username: ${GNMI_USERNAME}
password: ${GNMI_PASSWORD}
tls-ca: ca.pem

targets:
  leaf1:
    address: 192.0.2.1:6030
    subscriptions: [ports, ethernet, queues, lldp, optics, arista-pfc, arista-fec]
  leaf2:
    address: 192.0.2.2:9339
    subscriptions: [ports, ethernet, queues, lldp, cumulus-pfc, cumulus-fec]
  leaf3:
    address: 192.0.2.3:32767
    subscriptions: [ports, ethernet, queues, lldp]
  leaf4:
    address: 192.0.2.4:57400
    subscriptions: [srlinux, srlinux-speed]
  leaf5:
    address: 192.0.2.5:8080
    subscriptions: [sonic-ports, sonic-state, sonic-queues]

subscriptions:
  ports:
    paths:
      - /interfaces/interface/state/counters
      - /interfaces/interface/state/oper-status
    stream-mode: sample
    sample-interval: 5s
    encoding: proto
  # Speed, FEC, CRC errors and link-level pause; on Juniper also PFC.
  ethernet:
    paths:
      - /interfaces/interface/ethernet/state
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
  # For `fabricscope review`. No diagnosis needs it.
  optics:
    paths:
      - /components/component/transceiver/physical-channels/channel/state/input-power/instant
      - /components/component/transceiver/physical-channels/channel/state/output-power/instant
      - /components/component/state/temperature/instant
      - /components/component/state/serial-no
      - /interfaces/interface/state/transceiver
    stream-mode: sample
    sample-interval: 15m
    encoding: proto
  arista-pfc:
    paths:
      - /interfaces/interface/ethernet/pfc
    stream-mode: sample
    sample-interval: 5s
    encoding: proto
  arista-fec:
    paths:
      - /interfaces/interface/ethernet/phys/phy/ingress/fec/state
    stream-mode: sample
    sample-interval: 5s
    encoding: proto
  cumulus-pfc:
    paths:
      - /qos/interfaces/interface/switch-priority/state
    stream-mode: sample
    sample-interval: 5s
    encoding: proto
  cumulus-fec:
    paths:
      - /interfaces/interface/phy/fec/state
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
  srlinux-speed:
    paths:
      - /interface/ethernet/port-speed
    stream-mode: sample
    sample-interval: 5s
    encoding: json_ietf
  # A path for each port. The reply to Ethernet* is one event, which gnmic drops without a word once it passes 1 MiB,
  # at about 128 ports. It also names ports by their vendor aliases, which the topology lacks.
  sonic-ports:
    target: COUNTERS_DB
    paths:
      - COUNTERS/{port}
    stream-mode: sample
    sample-interval: 5s
    encoding: json_ietf
  sonic-state:
    target: APPL_DB
    paths:
      - PORT_TABLE/{port}
    stream-mode: sample
    sample-interval: 5s
    encoding: json_ietf
  # SONiC polls its queues every 10 s by default. Sampling faster gives repeats and then a jump.
  sonic-queues:
    target: COUNTERS_DB
    paths:
      - COUNTERS/{port}/Queues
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
