-- Which rank is slow?
-- The rank that arrives last waits least, so it has the shortest duration. It cost the others their wait.
WITH instances AS (
    SELECT job, arg_min(rank, duration_ns) AS rank, arg_min(host, duration_ns) AS host,
           median(duration_ns) - min(duration_ns) AS wait_ns
    FROM collectives
    WHERE $in_range(start_ns) AND op IN ('all_reduce', 'all_gather', 'reduce_scatter', 'all_to_all')
    GROUP BY job, attempt, communicator, op, seq
    HAVING count(duration_ns) > 1
)
SELECT job, rank, max(host) AS host, count(*) AS times_last, sum(wait_ns) / 1e6 AS kept_others_waiting_ms
FROM instances
GROUP BY job, rank
ORDER BY kept_others_waiting_ms DESC, job, rank
LIMIT 100
