# Where each source's counters go. `readers.paths` in the config adds rules of the same form.
#
# A path that starts with / is a gNMI path. Case, - or _, and module prefixes do not matter. Other paths are the names
# that one reader gives its counters. Where two rules fill one column of one port, the earlier wins.
# Queue 255 stands for the whole link: pause that has no priority.

openconfig:
  - under: /interfaces/interface[name={port}]/state
    oper-status: ports.up
    counters/in-octets: ports.rx_bytes
    counters/out-octets: ports.tx_bytes
    counters/in-errors: ports.rx_errors
    counters/in-fcs-errors: ports.rx_errors
    counters/in-discards: ports.rx_discards
    counters/out-discards: ports.tx_discards
    counters/link-transitions: ports.link_transitions
    counters/interface-transitions: ports.link_transitions
    counters/carrier-transitions: ports.link_transitions
  - under: /interfaces/interface[name={port}]/ethernet/state
    negotiated-port-speed: ports.speed_gbps
    port-speed: ports.speed_gbps
    counters/in-crc-errors: ports.rx_errors
    counters/fec-corrected-blocks: ports.fec_corrected
    counters/fec-uncorrectable-blocks: ports.fec_uncorrected
    counters/in-mac-pause-frames: {column: queues.pfc_rx_frames, queue: 255, skip_zero: true}
    counters/out-mac-pause-frames: {column: queues.pfc_tx_frames, queue: 255, skip_zero: true}
  - under: /qos/interfaces/interface[interface-id={port}]/output/queues/queue[name={queue}]/state
    transmit-octets: queues.tx_bytes
    transmit-pkts: queues.tx_packets
    dropped-pkts: queues.dropped_packets
    ecn-marked-pkts: queues.ecn_marked_packets
    max-queue-len: queues.peak_bytes

arista:
  - under: /interfaces/interface[name={port}]/ethernet/pfc/priorities/priority[index={queue}]/state
    in-frames: queues.pfc_rx_frames
    out-frames: queues.pfc_tx_frames
    pfc-on-total-rx-time: queues.pfc_rx_pause_ns
    rx-transitions: priorities.pause_transitions
    dropped-pkts: priorities.ingress_drops
  - under: /interfaces/interface[name={port}]/ethernet/pfc/watchdog/tx-queues/tx-queue[index={queue}]/state
    stuck-count: priorities.watchdog_storms
    recovery-count: priorities.watchdog_restores
  - under: /interfaces/interface[name={port}]/ethernet/phys/phy/ingress/fec/state
    corrected-codewords: ports.fec_corrected
    uncorrected-codewords: ports.fec_uncorrected
  - under: lanz
    queue_bytes: queues.depth_bytes

cumulus:
  - under: /qos/interfaces/interface[interface-id={port}]/switch-priority[priority={queue}]/state/counters
    in-pause-pkts: queues.pfc_rx_frames
    out-pause-pkts: queues.pfc_tx_frames
    in-pause-duration: {column: queues.pfc_rx_pause_ns, scale: 1000}
    out-pause-duration: {column: queues.pfc_tx_pause_ns, scale: 1000}
  - under: /qos/interfaces/interface[interface-id={port}]/output/queues/queue[name={queue}]/state
    no-buffer-uc-dropped-pkts: queues.dropped_packets
    instant-queue-len: queues.depth_bytes
  - under: /interfaces/interface[name={port}]/phy/fec/state
    rs-fec-uncorrectable-blocks: ports.fec_uncorrected

srlinux:
  - under: /interface[name={port}]
    oper-state: ports.up
    ethernet/port-speed: ports.speed_gbps
    statistics/in-octets: ports.rx_bytes
    statistics/out-octets: ports.tx_bytes
    statistics/in-error-packets: ports.rx_errors
    statistics/in-fcs-error-packets: ports.rx_errors
    statistics/in-discarded-packets: ports.rx_discards
    statistics/out-discarded-packets: ports.tx_discards
    # Unlike OpenConfig's, it counts only from down to up.
    statistics/carrier-transitions: {column: ports.link_transitions, scale: 2}
  - under: /qos/interfaces/interface[interface-id={port}]/pfc/statistics/pfc-priority[index={queue}]
    pfc-pause-frames-received: queues.pfc_rx_frames
    pfc-pause-frames-generated: queues.pfc_tx_frames
    pfc-transitions: priorities.pause_transitions
    deadlock-recovery-occurrences: priorities.watchdog_storms
  - under: /qos/interfaces/interface[interface-id={port}]/output/queues/queue[queue-name={queue}]/queue-statistics/aggregate-statistics
    transmitted-octets: queues.tx_bytes
    transmitted-packets: queues.tx_packets
    dropped-packets: queues.dropped_packets
    ecn-marked-packets: queues.ecn_marked_packets

juniper:
  - under: /interfaces/interface[name={port}]/ethernet/state/counters/jnx-pfc-statistics[priority={queue}]
    in-mac-pause-frames: queues.pfc_rx_frames
    out-mac-pause-frames: queues.pfc_tx_frames
  - under: /interfaces/interface[name={port}]/state/counters/out-queue[queue-number={queue}]
    bytes: queues.tx_bytes
    pkts: queues.tx_packets
    tail-drop-pkts: queues.dropped_packets

sonic:
  - under: sonic
    oper_status: ports.up
    speed: {column: ports.speed_gbps, scale: 0.001}
    SAI_PORT_STAT_IF_IN_OCTETS: ports.rx_bytes
    SAI_PORT_STAT_IF_OUT_OCTETS: ports.tx_bytes
    SAI_PORT_STAT_IF_IN_ERRORS: ports.rx_errors
    SAI_PORT_STAT_IF_IN_DISCARDS: ports.rx_discards
    SAI_PORT_STAT_IF_OUT_DISCARDS: ports.tx_discards
    SAI_PORT_STAT_IF_IN_FEC_CORRECTABLE_FRAMES: ports.fec_corrected
    SAI_PORT_STAT_IF_IN_FEC_NOT_CORRECTABLE_FRAMES: ports.fec_uncorrected
    SAI_PORT_STAT_PAUSE_RX_PKTS: {column: queues.pfc_rx_frames, queue: 255, skip_zero: true}
    SAI_PORT_STAT_PAUSE_TX_PKTS: {column: queues.pfc_tx_frames, queue: 255, skip_zero: true}
    SAI_PORT_STAT_PFC_{queue}_RX_PKTS: queues.pfc_rx_frames
    SAI_PORT_STAT_PFC_{queue}_TX_PKTS: queues.pfc_tx_frames
    SAI_PORT_STAT_PFC_{queue}_RX_PAUSE_DURATION_US: {column: queues.pfc_rx_pause_ns, scale: 1000}
    SAI_PORT_STAT_PFC_{queue}_TX_PAUSE_DURATION_US: {column: queues.pfc_tx_pause_ns, scale: 1000}
    SAI_PORT_STAT_PFC_{queue}_ON2OFF_RX_PKTS: priorities.pause_transitions
    EST_PORT_STAT_PFC_{queue}_ON2OFF_RX_PKTS: priorities.pause_transitions
    EST_PORT_STAT_PFC_{queue}_RX_PAUSE_DURATION_US: {column: priorities.estimated_rx_pause_ns, scale: 1000}
    SAI_QUEUE_STAT_BYTES: queues.tx_bytes
    SAI_QUEUE_STAT_PACKETS: queues.tx_packets
    SAI_QUEUE_STAT_DROPPED_PACKETS: queues.dropped_packets
    SAI_QUEUE_STAT_WRED_ECN_MARKED_PACKETS: queues.ecn_marked_packets
    SAI_QUEUE_STAT_CURR_OCCUPANCY_BYTES: queues.depth_bytes
    SAI_INGRESS_PRIORITY_GROUP_STAT_DROPPED_PACKETS: priorities.ingress_drops
    PFC_WD_STATUS: priorities.stormed
    PFC_WD_QUEUE_STATS_DEADLOCK_DETECTED: priorities.watchdog_storms
    PFC_WD_QUEUE_STATS_DEADLOCK_RESTORED: priorities.watchdog_restores
    PFC_WD_QUEUE_STATS_TX_DROPPED_PACKETS: priorities.watchdog_drops
  # The last poll's peak is best, then that of the last two minutes, then the peak since somebody cleared it.
  - &watermarks
    under: sonic
    SAI_QUEUE_STAT_SHARED_WATERMARK_BYTES: queues.peak_bytes
    SAI_INGRESS_PRIORITY_GROUP_STAT_SHARED_WATERMARK_BYTES: priorities.ingress_peak_bytes
    SAI_INGRESS_PRIORITY_GROUP_STAT_XOFF_ROOM_WATERMARK_BYTES: priorities.headroom_peak_bytes
  - {<<: *watermarks, under: sonic/PERIODIC_WATERMARKS}
  - {<<: *watermarks, under: sonic/USER_WATERMARKS}

ethtool:
  # mlx5. Its plain rx_bytes and tx_bytes leave out RDMA.
  - under: ethtool
    rx_bytes_phy: ports.rx_bytes
    tx_bytes_phy: ports.tx_bytes
    rx_crc_errors_phy: ports.rx_errors
    rx_corrected_bits_phy: ports.fec_corrected
    rx_discards_phy: ports.rx_discards
    tx_discards_phy: ports.tx_discards
    link_down_events_phy: {column: ports.link_transitions, scale: 2}
    tx_prio{queue}_bytes: queues.tx_bytes
    tx_prio{queue}_packets: queues.tx_packets
    rx_prio{queue}_pause: queues.pfc_rx_frames
    tx_prio{queue}_pause: queues.pfc_tx_frames
    rx_prio{queue}_pause_duration: {column: queues.pfc_rx_pause_ns, scale: 1000}
    tx_prio{queue}_pause_duration: {column: queues.pfc_tx_pause_ns, scale: 1000}
    rx_prio{queue}_pause_transition: priorities.pause_transitions
    rx_prio{queue}_buf_discard: priorities.ingress_drops
    rx_prio{queue}_discards: priorities.ingress_drops
    rx_global_pause: {column: queues.pfc_rx_frames, queue: 255}
    tx_global_pause: {column: queues.pfc_tx_frames, queue: 255}
    rx_global_pause_duration: {column: queues.pfc_rx_pause_ns, queue: 255, scale: 1000}
    tx_global_pause_duration: {column: queues.pfc_tx_pause_ns, queue: 255, scale: 1000}
  # bnxt_en
  - under: ethtool
    rx_fcs_err_frames: ports.rx_errors
    rx_stat_discard: ports.rx_discards
    rx_fec_corrected_blocks: ports.fec_corrected
    rx_fec_uncorrectable_blocks: ports.fec_uncorrected
    link_down_events: {column: ports.link_transitions, scale: 2}
    tx_bytes_pri{queue}: queues.tx_bytes
    tx_packets_pri{queue}: queues.tx_packets
    rx_pfc_ena_frames_pri{queue}: queues.pfc_rx_frames
    tx_pfc_ena_frames_pri{queue}: queues.pfc_tx_frames
    pfc_pri{queue}_rx_duration_us: {column: queues.pfc_rx_pause_ns, scale: 1000}
    pfc_pri{queue}_tx_duration_us: {column: queues.pfc_tx_pause_ns, scale: 1000}
    pfc_pri{queue}_rx_transitions: priorities.pause_transitions
    rx_pause_frames: {column: queues.pfc_rx_frames, queue: 255, skip_zero: true}
    tx_pause_frames: {column: queues.pfc_tx_frames, queue: 255, skip_zero: true}
    rx_bytes: ports.rx_bytes
    tx_bytes: ports.tx_bytes
    # node_exporter's spelling
    rx_bytes_total: ports.rx_bytes
    tx_bytes_total: ports.tx_bytes

rdma:
  # sysfs and rdma_exporter. Data counters are in words of 4 bytes, whatever the link's width.
  - under: rdma
    state: ports.up
    rate: ports.speed_gbps
    port_rcv_data: {column: ports.rx_bytes, scale: 4}
    port_xmit_data: {column: ports.tx_bytes, scale: 4}
    rx_bytes: ports.rx_bytes
    tx_bytes: ports.tx_bytes
    port_rcv_errors: &received_errors {column: ports.rx_errors, stops_at: 65535}
    port_xmit_discards: &sent_discards {column: ports.tx_discards, stops_at: 65535}
    symbol_error: &symbol_errors {column: ports.fec_uncorrected, stops_at: 65535}
    rx_roce_discards: ports.rx_discards
    port_xmit_wait: ports.xmit_wait
    link_downed: &link_downs {column: ports.link_transitions, scale: 2, stops_at: 255}
    np_cnp_sent: ports.cnp_sent
    rp_cnp_handled: ports.cnp_handled
    # Loss that no drop counter shows still shows in one of these.
    local_ack_timeout_err: &loss {column: ports.retransmits, add: true}
    packet_seq_err: *loss
    out_of_sequence: *loss
    roce_adp_retrans: *loss
    to_retransmits: *loss
    seq_err_naks_rcvd: *loss
    oos_drop_count: *loss
    roce_pfc_pause_frames_rx: queues.pfc_rx_frames
    roce_pfc_pause_frames_tx: queues.pfc_tx_frames
    roce_pfc_pause_duration_rx: {column: queues.pfc_rx_pause_ns, scale: 1000}
    roce_pfc_pause_duration_tx: {column: queues.pfc_tx_pause_ns, scale: 1000}
    roce_pfc_pause_transitions_rx: priorities.pause_transitions
    phy_rx_crc_errors: ports.rx_errors
    phy_rx_corrected_bits: ports.fec_corrected
    phy_link_down_events: {column: ports.link_transitions, scale: 2}
    netdev_rx_discards_phy: ports.rx_discards
    netdev_prio_buf_discard: priorities.ingress_drops
    netdev_prio_discards: priorities.ingress_drops
    netdev_global_pause_frames_rx: {column: queues.pfc_rx_frames, queue: 255}
    netdev_global_pause_frames_tx: {column: queues.pfc_tx_frames, queue: 255}
    netdev_global_pause_duration_rx: {column: queues.pfc_rx_pause_ns, queue: 255, scale: 1000}
    netdev_global_pause_duration_tx: {column: queues.pfc_tx_pause_ns, queue: 255, scale: 1000}

host_tools:
  # ibqueryerrors
  - under: ib
    PortRcvData: {column: ports.rx_bytes, scale: 4}
    PortXmitData: {column: ports.tx_bytes, scale: 4}
    PortRcvErrors: *received_errors
    PortXmitDiscards: *sent_discards
    SymbolErrorCounter: *symbol_errors
    LinkDownedCounter: *link_downs
    PortXmitWait: ports.xmit_wait
  - under: mlxlink
    State: ports.up
    Speed: ports.speed_gbps
    Effective Physical Errors: ports.fec_uncorrected
    Raw Physical Errors Per Lane: ports.fec_corrected
    Link Down Counter: {column: ports.link_transitions, scale: 2}
  # /sys/class/net. Its byte counts leave out RDMA.
  - under: net
    operstate: ports.up
    carrier_changes: ports.link_transitions
    carrier_down_count: {column: ports.link_transitions, scale: 2}
    rx_crc_errors: ports.rx_errors

node_exporter:
  # It has multiplied the data counters by 4 already.
  - under: node_infiniband
    state_id: ports.up
    rate_bytes_per_second: {column: ports.speed_gbps, scale: 8.0e-9}
    port_data_received_bytes_total: ports.rx_bytes
    port_data_transmitted_bytes_total: ports.tx_bytes
    port_errors_received_total: *received_errors
    symbol_error_total: *symbol_errors
    port_discards_received_total: ports.rx_discards
    port_discards_transmitted_total: *sent_discards
    port_transmit_wait_total: ports.xmit_wait
    link_downed_total: *link_downs
    np_cnp_packets_sent_total: ports.cnp_sent
    rp_cnp_packets_handled_total: ports.cnp_handled
    local_ack_timeout_errors_total: *loss
    packet_sequence_errors_total: *loss
    out_of_sequence_packets_received_total: *loss
    roce_adp_retransmits_total: *loss

other_exporters:
  # EFA has no pause. Its transport sends again what the network loses.
  - under: efa
    rx_bytes: ports.rx_bytes
    tx_bytes: ports.tx_bytes
    rx_drops: ports.rx_discards
    retrans_pkts: ports.retransmits
  - under: snmp
    ifOperStatus: ports.up
    ifHighSpeed: {column: ports.speed_gbps, scale: 0.001, skip_zero: true}
    ifHCInOctets: ports.rx_bytes
    ifHCOutOctets: ports.tx_bytes
    ifInErrors: ports.rx_errors
    dot3StatsFCSErrors: ports.rx_errors
    ifInDiscards: ports.rx_discards
    ifOutDiscards: ports.tx_discards
    dot3HCInPauseFrames: {column: queues.pfc_rx_frames, queue: 255, skip_zero: true}
    dot3HCOutPauseFrames: {column: queues.pfc_tx_frames, queue: 255, skip_zero: true}
    # CISCO-PFC-EXT-MIB, which SONiC serves too
    cpfcIfPriorityIndications: queues.pfc_rx_frames
    cpfcIfPriorityRequests: queues.pfc_tx_frames
  - under: sonic_exporter
    interface_operational_status: ports.up
    interface_speed_bytes: {column: ports.speed_gbps, scale: 8.0e-9}
    interface_receive_bytes: ports.rx_bytes
    interface_transmit_bytes: ports.tx_bytes
    interface_receive_errs_error: ports.rx_errors
    interface_receive_errs_discard: ports.rx_discards
    interface_transmit_errs_discard: ports.tx_discards
    interface_receive_errs_pause: {column: queues.pfc_rx_frames, queue: 255, skip_zero: true}
    interface_transmit_errs_pause: {column: queues.pfc_tx_frames, queue: 255, skip_zero: true}
    queue_bytes: queues.tx_bytes
    queue_packets: queues.tx_packets
    queue_dropped_packets: queues.dropped_packets
    queue_watermark_bytes_periodic_shared: queues.peak_bytes
    queue_watermark_bytes_user_shared: queues.peak_bytes
  # From version 0.10 it multiplies the data counters by 4 itself.
  - under: infiniband_exporter
    receive_data_bytes: ports.rx_bytes
    transmit_data_bytes: ports.tx_bytes
    receive_errors: *received_errors
    transmit_discards: *sent_discards
    symbol_error: *symbol_errors
    link_downed: *link_downs
    transmit_wait: ports.xmit_wait

gpus:
  - under: dcgm
    pci_bus_id: gpus.pci_address
    GPU_UTIL: {column: gpus.utilization, scale: 0.01}
    GPU_TEMP: gpus.temperature_c
    POWER_USAGE: gpus.power_w
    SM_CLOCK: gpus.clock_mhz
    CLOCKS_EVENT_REASONS: gpus.clock_reasons
    CLOCK_THROTTLE_REASONS: gpus.clock_reasons
    THERMAL_VIOLATION: gpus.thermal_throttled_ns
    POWER_VIOLATION: gpus.power_throttled_ns
    # Since the driver started, or else in the GPU's life.
    ECC_SBE_VOL_TOTAL: gpus.ecc_corrected
    ECC_SBE_AGG_TOTAL: gpus.ecc_corrected
    ECC_DBE_VOL_TOTAL: gpus.ecc_uncorrected
    ECC_DBE_AGG_TOTAL: gpus.ecc_uncorrected
    CORRECTABLE_REMAPPED_ROWS: gpus.remapped_rows
    UNCORRECTABLE_REMAPPED_ROWS: gpus.uncorrectable_remapped_rows
    ROW_REMAP_FAILURE: gpus.remap_failed
    PCIE_REPLAY_COUNTER: gpus.pcie_replays
    NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL: &nvlink {column: gpus.nvlink_errors, add: true}
    NVLINK_CRC_DATA_ERROR_COUNT_TOTAL: *nvlink
    NVLINK_REPLAY_ERROR_COUNT_TOTAL: *nvlink
    NVLINK_RECOVERY_ERROR_COUNT_TOTAL: gpus.nvlink_recoveries
    XID_ERRORS: gpus.last_xid
  - under: amd
    gpu_health: gpus.healthy
    gpu_gfx_activity: {column: gpus.utilization, scale: 0.01}
    # A model has one sensor of each pair, and may give 0 for the other.
    gpu_junction_temperature: {column: gpus.temperature_c, skip_zero: true}
    gpu_edge_temperature: {column: gpus.temperature_c, skip_zero: true}
    gpu_package_power: {column: gpus.power_w, skip_zero: true}
    gpu_average_package_power: {column: gpus.power_w, skip_zero: true}
    gpu_clock_system: gpus.clock_mhz
    gpu_clock_gpu_clock_type_system: gpus.clock_mhz
    gpu_ecc_correct_total: gpus.ecc_corrected
    gpu_ecc_uncorrect_total: gpus.ecc_uncorrected
    pcie_replay_count: gpus.pcie_replays
