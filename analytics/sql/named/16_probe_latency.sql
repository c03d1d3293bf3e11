-- Which paths are slow or lose probes?
SELECT src, dst, count(*) AS probes, avg((rtt_ns IS NULL)::INTEGER) AS lost_fraction,
       median(rtt_ns) / 1e3 AS p50_us, quantile_cont(rtt_ns, 0.99) / 1e3 AS p99_us, p99_us / nullif(p50_us, 0) AS ratio
FROM probes
WHERE $in_range(ts_ns)
GROUP BY src, dst
ORDER BY lost_fraction DESC, ratio DESC, src, dst
LIMIT 100
