-- Are these ECN marks normal?
-- Under DCQCN the order is marks, then congestion notifications, and pause last. Marks alone are no fault.
WITH marking AS (
    SELECT device, avg(ecn_fraction) AS mean_marked, max(ecn_fraction) AS most_marked,
           max(pausing_fraction) AS most_pausing, max(pfc_tx_per_s) AS most_pause_frames_per_s
    FROM queue_rates WHERE $in_range(ts_ns) GROUP BY device
), notified AS (
    SELECT max(cnp_sent_per_s) AS fabric_cnp_per_s FROM port_rates WHERE $in_range(ts_ns)
)
SELECT device,
       CASE WHEN most_marked IS NULL THEN 'marks are not counted'
            WHEN most_marked = 0 THEN 'worry: pause without marks'
            WHEN fabric_cnp_per_s = 0 THEN 'worry: marks without notifications'
            WHEN most_pausing > 0 OR most_pause_frames_per_s > 0 THEN 'marks, and pause too'
            ELSE 'normal' END AS reading,
       mean_marked, most_marked, most_pausing, fabric_cnp_per_s
FROM marking, notified
WHERE most_marked > 0 OR most_pausing > 0 OR most_pause_frames_per_s > 0
ORDER BY reading LIKE 'worry%' DESC, most_pausing DESC NULLS LAST, most_marked DESC, device
