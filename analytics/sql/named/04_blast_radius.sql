-- How wide is it: which jobs, how many GPUs, and what does it cost?
SELECT id, kind, state, root_device, victims AS ports_held, hit ->> 'job' AS job, (hit ->> 'gpus')::BIGINT AS gpus,
       (hit ->> 'slowdown')::DOUBLE AS slowdown, (hit ->> 'gpu_hours_lost')::DOUBLE AS job_gpu_hours_lost
FROM incidents LEFT JOIN LATERAL (SELECT unnest(json_extract(document, '$.jobs[*]')) AS hit) ON true
WHERE start_ns <= $end_ns AND coalesce(end_ns >= $start_ns, true)
ORDER BY job_gpu_hours_lost DESC NULLS LAST, ports_held DESC, id
