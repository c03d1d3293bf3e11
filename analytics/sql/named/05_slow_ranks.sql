-- Which rank is slow?
-- The rank that arrives last waits least, so it has the shortest duration. In a pipeline it may only have waited for an
-- earlier stage, so ranks that compute for longer than the job's median come first.
WITH instances AS (
    SELECT job, arg_min(rank, duration_ns) AS rank, median(duration_ns) - min(duration_ns) AS wait_ns
    FROM collectives
    WHERE $in_range(start_ns) AND op IN ('all_reduce', 'all_gather', 'reduce_scatter', 'all_to_all')
    GROUP BY job, attempt, communicator, op, seq
    HAVING count(duration_ns) > 1
), late AS (
    SELECT job, rank, count(*) AS times_last, sum(wait_ns) / 1e6 AS kept_others_waiting_ms FROM instances GROUP BY ALL
), ranks AS (
    SELECT job, rank, max(host) AS host, median(duration_ns) FILTER (op = 'compute') AS compute_ns
    FROM collectives WHERE $in_range(start_ns) GROUP BY ALL
)
SELECT job, rank, host, compute_ns / nullif(median(compute_ns) OVER (PARTITION BY job), 0) AS compute_over_median,
       times_last, kept_others_waiting_ms
FROM ranks LEFT JOIN late USING (job, rank)
ORDER BY if(compute_over_median > 1.2, compute_over_median, 0) DESC, kept_others_waiting_ms DESC NULLS LAST, job, rank
LIMIT 100
