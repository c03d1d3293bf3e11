"""One job's side of the story: what its incidents, logs and counters say about why it was slow, hung or died."""
