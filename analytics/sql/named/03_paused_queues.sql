-- Storm, deadlock, slow receiver or ordinary incast: what did the paused queues still send?
-- Held all the time and sending nothing is a storm or a deadlock. Held in part is a slow receiver or an incast.
SELECT device, port, queue, count(*) AS samples_paused, avg(paused_fraction) AS paused_fraction,
       avg(pfc_rx_per_s) AS pause_frames_per_s, avg(gbps) AS gbps_while_paused, avg(ecn_fraction) AS ecn_fraction,
       make_timestamp_ns(min(ts_ns)) AS first_paused, make_timestamp_ns(max(ts_ns)) AS last_paused
FROM queue_rates
WHERE $in_range(ts_ns) AND (queue_rates.paused_fraction > 0 OR pfc_rx_per_s > 0)
GROUP BY device, port, queue
ORDER BY sum(queue_rates.paused_fraction * interval_ns) DESC NULLS LAST, pause_frames_per_s DESC, device, port
LIMIT 100
