# The service's settings under Compose.
pipeline:
  retention: 7d
alerts:
  receivers:
    alertmanager: {type: alertmanager, url: "http://alertmanager:9093"}
