"""One module a page. They lay out what `fabricscope.analytics.sql` answers, and work nothing out themselves."""
