"""One module a subject. A rule is a pure function from a `Subject` to a `Verdict`."""
