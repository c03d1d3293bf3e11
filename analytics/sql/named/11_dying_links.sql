-- Is a link dying?
-- Corruption is steady and does not follow the load. A rise from the first half of the range to the second is a warning.
SELECT device, port, sum(errors) AS frame_errors, sum(uncorrected) AS fec_uncorrected, sum(transitions) AS flaps,
       sum(corrected) FILTER (ts_ns <= $middle_ns) AS fec_corrected_first_half,
       sum(corrected) FILTER (ts_ns > $middle_ns) AS fec_corrected_second_half,
       avg((errors > 0)::INTEGER) AS share_of_samples_with_errors
FROM port_rates
WHERE $in_range(ts_ns)
GROUP BY device, port
HAVING frame_errors > 0 OR fec_uncorrected > 0 OR flaps > 0 OR sum(corrected) > 0
ORDER BY fec_uncorrected DESC NULLS LAST, frame_errors DESC NULLS LAST, flaps DESC NULLS LAST,
         fec_corrected_second_half DESC, device, port
LIMIT 100
