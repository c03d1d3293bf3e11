# The lines of a log that become events. docs/logs.md explains the fields; `readers.log_patterns` adds more.
# Only the text that `match` covers is stored, so let it cover nothing that a user's program could have written.

# What launchers and collectors put before a message. Where two give the same field, the later in this list wins.
# None may tell one digit from another.
prefixes:
  - '^(?!rank)(?P<device>[A-Za-z][\w.-]*\d[\w.-]*|\d+\.\d+\.\d+\.\d+): '  # pdsh, clush, DeepSpeed
  - '^\[pod/(?P<device>[\w.-]+)/'  # kubectl logs --prefix
  - '\([^()]{1,120} pid=(?P<pid>\d+)(?:, ip=(?P<device>[\da-f.:]+))?\)'  # Ray
  - '\[\d+,(?P<rank>\d+)\]<std(?:out|err)>'  # mpirun --tag-output
  - '\[rank ?(?P<rank>\d+)\]'  # PyTorch
  - '(?:^|(?<=[\d\]Z] ))(?P<device>[A-Za-z][\w.-]*) (?:kern\.\w+ |[A-Z]{3,7} )?kernel(?:\[\d*\])?[: ]'
  - '(?<=[\dZ] )(?P<device>[A-Za-z][\w.-]*) (?:(?:NOTICE|INFO|WARNING|ERR|CRIT) )?[\w-]+[#/]\w+(?:\[\d+\])?:'  # SONiC
  - '(?<=[\dZ] )(?P<device>[A-Za-z][\w.-]*) [\w.-]+\[\d+\]: '  # any other program in a journal
  - '\[PG (?:ID \d+ PG GUID )?(?P<communicator>\w+) ?(?:\([^()]*\))? Rank (?P<group_rank>\d+)\]'
  - '\[Rank (?P<group_rank>\d+)\]'
  - '\[TC\]\[rank=(?P<group_rank>\d+)\](?:\[name=(?P<communicator>[^\]]+)\])?'
  - '(?<![\w-])(?P<device>\w[\w-]*(?:\.[\w-]+)*):(?P<pid>\d+):\d+ \[(?P<gpu>\d+)\] (?=(?:\S+:\d+ (?:\(\w+\) )?)?NCCL )'

device:
  kernel:
    - kind: xid
      contains: 'NVRM: Xid'
      match: 'NVRM: Xid \((?:PCI:)?(?P<pci>[\da-fA-F:.]+)[^)]*\): (?P<code>\d+)(?:, pid=(?P<pid>\d+))?.*'
    - kind: xid
      contains: fallen off the bus
      match: '^(?!.*NVRM: Xid).*?(?P<message>NVRM: GPU (?:at )?(?:PCI:)?(?P<pci>[\da-fA-F:.]{7,}?):? (?:GPU )?has fallen off the bus)'
      set: {code: 79}
    - kind: sxid
      contains: SXid (
      match: '(?:nvidia-nvswitch\d+: )?SXid \((?:PCI:)?(?P<pci>[\da-fA-F:.]+)\): (?P<code>\d+).*'
    - kind: link_down
      contains: Link down
      match: 'mlx[45]_(?:core|en):? (?:(?P<pci>[\da-f:.]{7,}) )?(?P<port>[\w.@-]+)(?: \([\w ]+\))?: Link down'
    - kind: link_up
      contains: Link up
      match: 'mlx[45]_(?:core|en):? (?:(?P<pci>[\da-f:.]{7,}) )?(?P<port>[\w.@-]+)(?: \([\w ]+\))?: Link up'
    - kind: link_down
      contains: NIC Link is Down
      match: '(?:\w+ (?P<pci>[\da-f:.]{7,}):? )?(?P<port>[\w.@-]+):? NIC Link is Down'
    - kind: link_up
      contains: NIC Link is Up
      match: '(?:\w+ (?P<pci>[\da-f:.]{7,}):? )?(?P<port>[\w.@-]+):? NIC Link is Up'
    - kind: nic_started
      contains: firmware version
      match: 'mlx5_core (?P<pci>[\da-f:.]{7,}): firmware version: [\d.]+'
    - kind: nic_recovered
      contains: health recovery succeeded
      match: 'mlx5_core (?P<pci>[\da-f:.]{7,}): .*health recovery succeeded'
    - kind: nic_error
      contains: [health compromised, leak of a command resource]
      match: 'mlx5_core (?P<pci>[\da-f:.]{7,}): .*(?:health compromised|leak of a command resource)'
    - kind: nic_warning
      contains: [Port module event, High Temperature, insufficient power, TX timeout detected]
      match: 'mlx5_core (?P<pci>[\da-f:.]{7,}?)(?: (?P<port>[\w.@-]+))?: .*(?:Cable error|Cable unplugged|High Temperature|insufficient power|TX timeout detected).*'
  rdma:
    - kind: link_down
      contains: Link DOWN
      match: '(?P<port>[\w.-]+): Port: \d+ Link DOWN'
    - kind: link_up
      contains: Link ACTIVE
      match: '(?P<port>[\w.-]+): Port: \d+ Link ACTIVE'
  sonic:
    - kind: link_down
      contains: oper state set from
      match: 'Port (?P<port>(?!PortChannel)\S+) oper state set from up to down'
    - kind: link_up
      contains: oper state set from
      match: 'Port (?P<port>(?!PortChannel)\S+) oper state set from \w+ to up'
    - kind: pfc_storm
      contains: PFC Watchdog
      match: 'PFC Watchdog detected PFC storm on port (?P<port>[^\s,]+), queue index (?P<code>\d+)'
    - kind: pfc_restored
      contains: PFC Watchdog
      match: 'PFC Watchdog storm restored on port (?P<port>[^\s,]+), queue index (?P<code>\d+)'

job:
  pytorch:
    - kind: timeout
      contains: collective operation timeout
      match: 'Watchdog caught collective operation timeout:(?: WorkNCCL\((?:SeqNum=(?P<seq>\d+), )?OpType=(?P<op>\w+)(?:, NumelIn=(?P<elements>\d+))?[\w\s,=\[\]-]*(?:\(ms\)=\d+\))?(?: ran for (?P<duration_ms>\d+) milliseconds)?)?'
    - kind: timeout
      contains: Operation timed out after
      match: '(?<=\] )Operation timed out after (?P<duration_ms>\d+) ?ms'
    - kind: timeout
      contains: [at NCCL work, by watchdog at work]
      match: '(?:(?:Timeout|Exception hit) at NCCL work|detected by watchdog at work(?: sequence id)?): (?P<seq>\d+)'
    - kind: progress
      contains: ast enqueued
      match: '[Ll]ast enqueued (?:NCCL )?work: (?P<seq>-?\d+), last completed (?:NCCL )?work: (?P<completed>-?\d+)'
    - kind: watchdog_stuck
      contains: [watchdog got stuck, Heartbeat monitor timed out]
      match: 'watchdog got stuck for (?P<duration_s>\d+) seconds|Heartbeat monitor timed out'
    - kind: call
      contains: CollectiveFingerPrint(
      match: 'Rank (?P<group_rank>\d+) is running (?:inconsistent )?collective: CollectiveFingerPrint\((?:SequenceNumber=(?P<seq>\d+),? ?)?OpType=(?P<op>\w+)(?:, TensorShape=\[(?P<elements>[\d, ]+)\])?'
      set: {rank: null, device: null, pid: null}
    - kind: peer_lost
      contains: [DistBackendError, DistNetworkError, DistStoreError]
      match: 'Dist(?:Backend|Network|Store)Error(?=: (?:NCCL error in|NCCL communicator was aborted|\[\d+\] is setting up|Failed to recv|Connection|Broken pipe|wait timeout|Socket Timeout))'
    - kind: peer_lost
      contains: Detected mismatch between collectives
      match: 'Detected mismatch between collectives'
  gloo:
    - kind: joined
      contains: peer ranks
      match: '\[Gloo\] Rank (?P<group_rank>\d+) is connected to (?P<peers>\d+) peer ranks'
    - kind: timeout
      contains: Timed out waiting
      match: 'Timed out waiting (?P<duration_ms>\d+)ms for (?:send|recv) operation'
    - kind: peer_lost
      contains: gloo/transport
      match: 'gloo/transport\S+ (?P<message>Connection (?:closed|reset) by peer|(?:Read|Write) (?:error|timeout)|Socket (?:unexpectedly )?closed|Application timeout caused pair closure|writev)'
    - kind: size_mismatch
      contains: op.preamble.length
      match: 'op\.preamble\.length <= op\.nbytes\. \d+ vs \d+'
  python:
    - kind: crash
      contains: [Error, Exception]
      match: '\[rank(?P<rank>\d+)\]: (?:\w+\.)*(?P<message>\w*(?:Error|Exception)(?=:|\s*$)(?:: (?:CUDA|HIP) (?:out of memory|error: [A-Za-z -]{1,80}))?)'
    - kind: crash
      contains: terminated with exception
      match: 'terminated with exception: (?P<message>(?:CUDA|HIP) error: [A-Za-z -]{1,80})'
  torchrun:
    - kind: detail
      contains: '  host      : '
      match: '  host      : (?P<device>[\w.-]+)'
    - kind: detail
      contains: '(local_rank: '
      match: '  rank +: (?P<rank>\d+) \(local_rank: \d+\)'
    - kind: exit
      contains: '  exitcode  : '
      match: 'exitcode  : (?P<signal>-)?(?P<code>\d+) \(pid: (?P<pid>\d+)\)'
  nccl:
    - kind: joined
      contains: Init COMPLETE
      match: 'comm (?P<handle>0x[\da-f]+) rank (?P<group_rank>\d+) nranks (?P<n_ranks>\d+) cudaDev (?P<gpu>\d+)(?: nvmlDev \d+)? busId (?P<bus_id>[\da-f]+)(?: parent \S+| splitCount \d+| color \S+| key \S+)*(?: commId (?P<communicator>0x[\da-f]+))? - Init COMPLETE'
    - kind: address
      contains: ['OOB ', 'Bootstrap']
      match: '(?:NET/\w+ ?: Using \[0\](?P<port>[\w.-]+:\d+)/.* OOB|Bootstrap ?: Using) [\w.@-]+:(?P<peer>[\da-f.:]+)(?:%\w+)?<\d+>'
    - kind: socket_fallback
      contains: [Using network Socket, 'No device found']
      match: '(?<=NCCL INFO )(?:Using network Socket|NET/IB : No device found)'
    - kind: call
      contains: ': opCount '
      match: '(?<=NCCL INFO )(?P<op>\w+): opCount (?P<seq_hex>[\da-f]+) sendbuff \S+ recvbuff \S+(?: acc \S+)? count (?P<elements>\d+) datatype \d+ op \d+ root \d+ comm (?P<handle>0x[\da-f]+) \[nranks=(?P<n_ranks>\d+)\]'
      last_of: ['[\w-]+:\d+:\d+ \[', 'comm 0x[\da-f]+']
    - kind: completion_error
      contains: Got completion from peer
      match: 'Got completion from peer (?:(?P<peer>[\w.:%-]+)<\d+> )?with (?:error |status=(?:\w+\()?)(?P<code>\d+)\)?(?:.*? vendor[ _]err[ =]\d+(?:.*? hca (?P<port>[\w.-]+))?)?'
    - kind: link_down
      contains: port error
      match: 'NET/IB ?: (?:(?P<port>[\w.-]+:\d+) )?Got (?:non-fatal )?async (?:error )?event ?: port error'
    - kind: link_up
      contains: port active
      match: 'NET/IB ?: (?:(?P<port>[\w.-]+:\d+) )?Got (?:non-fatal )?async (?:error )?event ?: port active'
    - kind: peer_lost
      contains: [Connection closed by remote peer, 'Call to recv from']
      match: 'Connection closed by remote peer (?P<peer>[\w.:-]+)<\d+>|Call to recv from \S+ failed'
    - kind: no_route
      contains: [No route to host, Connection timed out]
      match: '[Cc]onnect to (?P<peer>[\w.:-]+)<\d+> (?:failed ?:|returned) (?:No route to host|Connection timed out)(?!, retrying)'
  slurm:
    - kind: unresponsive
      contains: Node failure on
      match: 'error: Node failure on (?P<device>[\w.-]+)'
  trainer:
    - kind: member
      contains: [using world size, dist_world_size=, ', MEMBER: ']
      match: '(?:using world size: |dist_world_size=|MEMBER: \d+/)(?P<n_ranks>\d+)'
  ray:
    - kind: abridged
      contains: x across cluster]
      match: '\[repeated \d+x across cluster\]'
      once_for: 'across cluster'
  megatron:
    - kind: step
      contains: elapsed time per iteration
      match: 'iteration +(?P<step>\d+)/ *\d+ \|(?:[\w :.]+\|){0,3} elapsed time per iteration \((?:ms\): (?P<duration_ms>[\d.]+)|s\): (?P<duration_s>[\d.]+))'
  torchtitan:
    - kind: step
      contains: 'mfu: '
      match: 'step: +(?P<step>\d+)(?= +loss: )'
      once_for: 'step: +\d+'
