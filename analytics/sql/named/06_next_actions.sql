-- What do I do now?
SELECT id, severity, kind, root_device, root_port, action
FROM incidents
WHERE state = 'open'
ORDER BY list_position(['page', 'warn', 'info'], severity), (document ->> 'harm')::DOUBLE DESC
