# What each exporter's metrics are called in paths.yaml, and which labels say whose they are. The first entry that leads
# to a rule wins. The names of gnmic's and Telegraf's gNMI metrics follow from the paths, and need no entry.
#
#   metrics   a regular expression for the whole name
#   path      the counter's name in paths.yaml
#   tags      the port, queue or GPU
#   device    the labels that may name the device; by default those of a host
#   words     replaced within the name
#   value     where the reading is a label, and not the sample
#   beside    the series gives this as well as what another entry makes of it
#   true_at   the number that means up, or stormed; by default 1
#   enable    what makes the exporter give these. {counter} stands for the end of the path
#   off_by_default   by detector, the counters without which it runs but misses faults
#
# {name} stands for a group of the expression, or else a label. Of a list, the first whose names are all there is used.

- program: node_exporter
  metrics: node_ethtool_(?P<counter>.+)
  path: ethtool/{counter}
  words: {received: rx, transmitted: tx}
  tags: {port: "{device}"}
  enable: start it with --collector.ethtool
- program: node_exporter
  metrics: node_infiniband_(?P<counter>.+)
  path: node_infiniband/{counter}
  tags: &adapter {port: ["{device}:{port}", "{device}"]}
  true_at: 4
  enable: keep --collector.infiniband on; CNPs and retransmits need version 1.11

- program: rdma_exporter
  metrics: rdma_port_info
  path: rdma/state
  value: "{state}"
  tags: *adapter
- program: rdma_exporter
  metrics: rdma_(?P<counter>.+?)(_total)?
  path: ["rdma/{counter}_{direction}", "rdma/{counter}"]
  tags: {port: ["{device}:{port}", "{interface}"], queue: "{priority}"}
  enable: keep --collector.ethtool on

- program: EFA exporter
  metrics: node_amazonefa_(?P<counter>.+?)(_total)?
  path: efa/{counter}
  tags: *adapter

- program: dcgm-exporter
  metrics: DCGM_FI_DEV_(?P<counter>.+)
  path: dcgm/{counter}
  # In a pod without NODE_NAME, its own label holds the pod's name.
  device: &gpu_node [node, kubernetes_node, hostname, Hostname, instance]
  tags: {gpu: "{gpu}"}
  enable: add DCGM_FI_DEV_{counter} to the file of --collectors
  off_by_default:
    gpu_fault:
      - ECC_DBE_VOL_TOTAL
      - CLOCKS_EVENT_REASONS
      - NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL
      - NVLINK_RECOVERY_ERROR_COUNT_TOTAL
- program: dcgm-exporter
  metrics: DCGM_FI_DEV_(GPU_TEMP|SM_CLOCK)
  path: dcgm/pci_bus_id
  value: "{pci_bus_id}"
  beside: true
  device: *gpu_node
  tags: {gpu: "{gpu}"}

- program: AMD device-metrics-exporter
  metrics: (amd_)?(?P<counter>(gpu|pcie)_.+)
  path: ["amd/{counter}_{clock_type}", "amd/{counter}"]
  tags: {gpu: "{gpu_id}"}
  enable: add {counter}, in capitals, to GPUConfig.Fields

- program: snmp_exporter
  metrics: (?P<counter>(if|dot3|cpfc)[A-Z]\w+)
  path: snmp/{counter}
  device: [instance]
  tags: {port: ["{ifName}", "{ifDescr}"], queue: "{cpfcIfPriorityValue}"}
  enable: walk {counter}, in if_mib or a module of your own

- program: sonic-exporter
  metrics: sonic_(?P<counter>(interface|queue)_.+?)(_total)?
  path: ["sonic_exporter/{counter}_{type}_{watermark}", "sonic_exporter/{counter}_{type}", "sonic_exporter/{counter}"]
  tags: {port: "{device}", queue: "{queue}"}
  enable: keep --collector.interface and --collector.queue on

- program: infiniband_exporter
  metrics: infiniband_(switch|hca)_port_(?P<counter>.+?)(_total)?
  path: infiniband_exporter/{counter}
  device: [guid]
  tags: {port: "{port}"}
  enable: keep --collector.switch on, and add --collector.hca for the hosts' ends

# SONiC's paths have no keys, so the port and queue end up in the metric's name.
- &sonic
  program: gnmic or Telegraf
  metrics: '\w*?(?P<table>(PERIODIC|USER)_WATERMARKS)_\w*?(?P<p>Ethernet\d+)(_(?P<q>\d+))?_(?P<counter>SAI_\w+)'
  path: sonic/{table}/{counter}
  device: [source]
  tags: {port: "{p}", queue: "{q}"}
- <<: *sonic
  metrics: '\w*?(?P<p>Ethernet\d+)(_(?P<q>\d+))?_(?P<counter>PFC_WD_STATUS|oper_status)'
  path: sonic/{counter}
  value: ["{PFC_WD_STATUS}", "{oper_status}"]
- <<: *sonic
  metrics: '\w*?(?P<p>Ethernet\d+)(_(?P<q>\d+))?_(?P<counter>(SAI|EST|PFC_WD)_\w+|speed|oper_status)'
  path: sonic/{counter}

- program: Telegraf
  metrics: ethtool_(?P<counter>.+)
  path: ethtool/{counter}
  device: [host, instance]
  tags: {port: "{interface}"}
  enable: add [[inputs.ethtool]]
- program: Telegraf
  metrics: infiniband_(?P<counter>.+)
  path: rdma/{counter}
  device: [host, instance]
  tags: *adapter
  true_at: 4
  enable: add [[inputs.infiniband]]

# For a rule of readers.paths that gives a metric's own name.
- program: your own rule
  metrics: (?P<counter>.+)
  path: "{counter}"
  device: [source, hostname, node, instance]
  tags:
    port: ["{device}:{port}", "{port}", "{interface_name}", "{interface}", "{ifName}", "{name}", "{device}"]
    queue: ["{queue}", "{priority}"]
    gpu: "{gpu}"
