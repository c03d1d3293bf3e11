-- When do I run out: how full are the links while they are in use?
-- The mean hides the communication phase, and a full link hides the demand above its capacity.
WITH samples AS (
    SELECT device, port, sum(utilization) AS load
    FROM queue_rates WHERE $in_range(ts_ns) AND utilization IS NOT NULL GROUP BY device, port, ts_ns
)
SELECT device, port, quantile_cont(load, 0.95) AS p95_load, avg(load) AS mean_load,
       avg((load >= 0.95)::INTEGER) AS share_of_samples_full
FROM samples
GROUP BY device, port
ORDER BY p95_load DESC, mean_load DESC, device, port
LIMIT 100
