"""One module a page. They lay out what `analytics.sql` answers, and work nothing out themselves."""
