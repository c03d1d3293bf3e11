-- Does every hop agree: which settings differ from those of the same role and queue?
WITH settings AS (
    UNPIVOT (SELECT device, port, queue, role, COLUMNS('^(ecn|k.*_bytes|pmax|pfc|watchdog|alpha|mtu_bytes)$')::VARCHAR
             FROM switch_settings LEFT JOIN devices USING (device))
    ON COLUMNS(* EXCLUDE (device, port, queue, role)) INTO NAME setting VALUE found
)
SELECT device, port, queue, setting, found, mode(found) OVER (PARTITION BY role, queue, setting) AS usual
FROM settings
QUALIFY found <> usual
ORDER BY device, port, queue, setting
