"""One file for each way of sending an object. Each fills a `Survey` by running the real thing."""
