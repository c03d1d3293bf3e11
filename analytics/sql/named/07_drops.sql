-- Did lossless traffic drop, and why?
-- Drops while held point to a watchdog, those on ingress or while holding to too little headroom, and frame errors to the cable.
WITH lost AS (
    SELECT device, port, queue, drops, paused_fraction, pausing_fraction, NULL AS inward
    FROM queue_rates WHERE $in_range(ts_ns)
    UNION ALL
    SELECT device, port, queue, ingress_dropped, NULL, NULL, ingress_dropped FROM priority_rates WHERE $in_range(ts_ns)
), dropping AS (
    SELECT device, port, queue, sum(drops) AS dropped, sum(inward) AS on_ingress,
           sum(drops) FILTER (paused_fraction > 0) AS while_held,
           sum(drops) FILTER (pausing_fraction > 0) AS while_holding
    FROM lost
    GROUP BY ALL
    HAVING dropped > 0
), seen_pfc AS (
    SELECT DISTINCT device, port, queue, true AS saw_pfc FROM queues
    WHERE $in_range(ts_ns) AND $seen_pfc
), faulty AS (
    SELECT device, port, sum(errors) AS frame_errors FROM port_rates WHERE $in_range(ts_ns) GROUP BY ALL
)
SELECT device, port, queue, configured_lossless(device, port, queue) OR coalesce(saw_pfc, false) AS lossless,
       dropped, while_held, while_holding, frame_errors, on_ingress
FROM dropping LEFT JOIN seen_pfc USING (device, port, queue) LEFT JOIN faulty USING (device, port)
ORDER BY lossless DESC, dropped DESC, device, port
