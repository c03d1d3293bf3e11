-- Did lossless traffic drop, and why?
-- Drops while held point to a watchdog, drops while holding to too little headroom, and frame errors to the cable.
WITH dropping AS (
    SELECT device, port, queue, sum(drops) AS dropped, sum(drops) FILTER (paused_fraction > 0) AS while_held,
           sum(drops) FILTER (pausing_fraction > 0) AS while_holding,
           coalesce(max(pfc_rx_per_s) > 0 OR max(pfc_tx_per_s) > 0, false) AS saw_pfc
    FROM queue_rates
    WHERE $in_range(ts_ns)
    GROUP BY ALL
    HAVING dropped > 0
), faulty AS (
    SELECT device, port, sum(errors) AS frame_errors FROM port_rates WHERE $in_range(ts_ns) GROUP BY ALL
)
SELECT device, port, queue, queue IN (3, 4) OR saw_pfc AS lossless, dropped, while_held, while_holding, frame_errors
FROM dropping LEFT JOIN faulty USING (device, port)
ORDER BY lossless DESC, dropped DESC, device, port
