-- Is traffic balanced over each switch's links to other switches?
-- A full link beside idle ones is a hash collision. When all are full, the switch is out of capacity.
WITH ends AS (
    SELECT a_device AS device, a_port AS port, b_device AS peer FROM links WHERE valid_to_ns IS NULL
    UNION SELECT b_device, b_port, a_device FROM links WHERE valid_to_ns IS NULL
), switches AS (
    -- Where no role is stored, a host is a device with one neighbour.
    SELECT device FROM ends LEFT JOIN devices USING (device)
    GROUP BY device, role HAVING coalesce(role <> 'host', count(DISTINCT peer) > 1)
), samples AS (
    SELECT device, port, sum(utilization) AS load
    FROM queue_rates WHERE $in_range(ts_ns) GROUP BY device, port, ts_ns
), loads AS (
    SELECT device, port, avg(load) AS load
    FROM samples JOIN ends USING (device, port)
    WHERE device IN (FROM switches) AND peer IN (FROM switches)
    GROUP BY ALL
)
SELECT device, count(load) AS links, arg_max(port, load) AS busiest_port, max(load) AS busiest, avg(load) AS mean,
       min(load) AS idlest, max(load) / nullif(avg(load), 0) AS imbalance
FROM loads
GROUP BY device
ORDER BY busiest - mean DESC NULLS LAST, device
