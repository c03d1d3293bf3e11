-- Did lossless traffic drop, and why?
-- Drops while held point to a watchdog, drops while holding to too little headroom, and frame errors to the cable.
WITH dropping AS (
    SELECT device, port, queue, sum(drops) AS dropped, sum(drops) FILTER (paused_fraction > 0) AS while_held,
           sum(drops) FILTER (pausing_fraction > 0) AS while_holding
    FROM queue_rates
    WHERE $in_range(ts_ns)
    GROUP BY ALL
    HAVING dropped > 0
), seen_pfc AS (
    SELECT DISTINCT device, port, queue, true AS saw_pfc FROM queues
    WHERE $in_range(ts_ns) AND $seen_pfc
), faulty AS (
    SELECT device, port, sum(errors) AS frame_errors FROM port_rates WHERE $in_range(ts_ns) GROUP BY ALL
)
SELECT device, port, queue, configured_lossless(device, port, queue) OR coalesce(saw_pfc, false) AS lossless,
       dropped, while_held, while_holding, frame_errors
FROM dropping LEFT JOIN seen_pfc USING (device, port, queue) LEFT JOIN faulty USING (device, port)
ORDER BY lossless DESC, dropped DESC, device, port
