-- Is it the network at all?
SELECT layer, state, severity, kind, root_device, root_port, root_ranks, make_timestamp_ns(start_ns) AS onset, summary
FROM incidents
WHERE start_ns <= $end_ns AND coalesce(end_ns >= $start_ns, true)
ORDER BY state, list_position(['page', 'warn', 'info'], severity), (document ->> 'harm')::DOUBLE DESC
