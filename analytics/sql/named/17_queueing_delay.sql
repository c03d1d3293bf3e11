-- How long do packets wait at each port?
-- An estimate: the bytes queued over the link's nominal speed. A paused port drains slower, so it waits longer than this.
-- A port that is mostly empty has a median of zero, and so no ratio.
WITH speeds AS (
    SELECT unnest([a_device, b_device]) AS device, unnest([a_port, b_port]) AS port, speed_gbps
    FROM links WHERE valid_to_ns IS NULL
    UNION ALL SELECT DISTINCT device, port, speed_gbps FROM ports WHERE $in_range(ts_ns) AND speed_gbps > 0
), nominal AS (
    SELECT device, port, max(speed_gbps) AS gbps FROM speeds WHERE speed_gbps > 0 GROUP BY device, port
), delays AS (
    SELECT device, port, sum(depth_bytes) * 8 / gbps / 1e3 AS delay_us
    FROM queues JOIN nominal USING (device, port)
    WHERE $in_range(ts_ns) AND depth_bytes IS NOT NULL
    GROUP BY device, port, gbps, ts_ns
)
SELECT device, port, count(*) AS n, median(delay_us) AS p50_us, quantile_cont(delay_us, 0.99) AS p99_us,
       max(delay_us) AS max_us, p99_us / nullif(p50_us, 0) AS ratio,
       CASE WHEN ratio IS NULL OR n < 20 THEN 'unknown' WHEN ratio < 2 THEN 'healthy'
            WHEN ratio > 5 THEN 'warning' ELSE 'degraded' END AS status
FROM delays
GROUP BY device, port
ORDER BY p99_us DESC, max_us DESC, device, port
LIMIT 100
