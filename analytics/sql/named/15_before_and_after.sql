-- Did the tuning help: how does the second half of the range compare with the first?
-- Choose a range with the change in its middle.
WITH halves AS (
    SELECT job, op, bytes,
           quantile_cont(duration_ns / 1e6, [0.5, 0.99]) FILTER (start_ns <= $middle_ns) AS earlier,
           quantile_cont(duration_ns / 1e6, [0.5, 0.99]) FILTER (start_ns > $middle_ns) AS later
    FROM collectives
    WHERE $in_range(start_ns)
    GROUP BY ALL
)
SELECT job, op, bytes, earlier[1] AS p50_before_ms, later[1] AS p50_after_ms, earlier[2] AS p99_before_ms,
       later[2] AS p99_after_ms, later[2] / nullif(earlier[2], 0) AS p99_after_over_before
FROM halves
ORDER BY job, op, bytes
