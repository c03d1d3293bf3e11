-- What is already down, before I take anything else out?
-- For the load after one more failure, run: fabricscope whatif
SELECT device, port, make_timestamp_ns(max(ts_ns) FILTER (up)) AS last_seen_up, make_timestamp_ns(max(ts_ns)) AS last_sample
FROM ports
WHERE $in_range(ts_ns) AND up IS NOT NULL
GROUP BY device, port
HAVING NOT arg_max(up, ts_ns)
ORDER BY last_seen_up DESC NULLS LAST, device, port
