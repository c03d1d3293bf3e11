"""From stored rows to answers: tails, detectors, incidents, alerts, failure-state load and SQL."""
