-- Can I trust this screen: which devices are silent, or reset their counters?
WITH samples AS (
    SELECT device, ts_ns, interval_ns, reset FROM queue_rates WHERE $in_range(ts_ns)
    UNION ALL SELECT device, ts_ns, interval_ns, reset FROM port_rates WHERE $in_range(ts_ns)
), heard AS (
    SELECT device, count(*) AS samples, max(ts_ns) AS last_ns, max(interval_ns) / 1e9 AS longest_gap_s,
           count(*) FILTER (reset) AS counter_resets
    FROM samples GROUP BY device
), cabled AS (
    SELECT DISTINCT unnest([a_device, b_device]) AS device FROM links WHERE valid_to_ns IS NULL
)
SELECT device, coalesce(samples, 0) AS samples, make_timestamp_ns(last_ns) AS last_heard,
       (max(last_ns) OVER () - last_ns) / 1e9 AS behind_newest_s, longest_gap_s, counter_resets
FROM cabled FULL JOIN heard USING (device)
ORDER BY behind_newest_s DESC NULLS FIRST, counter_resets DESC, device
