-- Who started the pauses, and who is only a victim?
-- An origin holds its neighbours for longer than anything holds it. Either end of a link may have reported the pause.
-- Where no durations are counted, the times are empty and the part is judged by frames.
WITH ports_seen AS (
    SELECT device, port, queue,
           sum(paused_fraction * interval_ns) / 1e6 AS held_ms, sum(pausing_fraction * interval_ns) / 1e6 AS holding_ms,
           coalesce(held_ms, sum(pfc_rx_per_s * interval_ns) / 1e9) AS held,
           coalesce(holding_ms, sum(pfc_tx_per_s * interval_ns) / 1e9) AS holding
    FROM queue_rates
    WHERE $in_range(ts_ns)
    GROUP BY device, port, queue
), ends AS (
    SELECT a_device AS device, a_port AS port, b_device AS peer, b_port AS peer_port FROM links WHERE valid_to_ns IS NULL
    UNION SELECT b_device, b_port, a_device, a_port FROM links WHERE valid_to_ns IS NULL
), both_ends AS (
    SELECT device, port, held_ms, holding_ms, held, holding FROM ports_seen
    UNION ALL SELECT peer, peer_port, holding_ms, held_ms, holding, held FROM ports_seen JOIN ends USING (device, port)
)
SELECT device, CASE WHEN max(holding) > 2 * coalesce(max(held), 0) THEN 'origin'
                    WHEN max(holding) > 0 THEN 'passes it on' ELSE 'victim' END AS part,
       arg_max(port, holding) FILTER (holding > 0) AS holding_port, max(holding_ms) AS longest_holding_ms,
       arg_max(port, held) FILTER (held > 0) AS held_port, max(held_ms) AS longest_held_ms
FROM both_ends
GROUP BY device
HAVING max(holding) > 0 OR max(held) > 0
ORDER BY part, max(holding) DESC NULLS LAST, max(held) DESC, device
