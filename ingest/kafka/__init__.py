"""A partitioned log: Apache Kafka, or an embedded one behind the same interface."""
