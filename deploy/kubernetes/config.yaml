# Each key of the Secret named fabricscope is a file in /run/secrets/fabricscope.
# kafka:
#   tls: {ca_file: /run/secrets/fabricscope/kafka-ca.crt}
#   sasl: {username: fabricscope, password: {file: /run/secrets/fabricscope/kafka-password}}
pipeline:
  retention: 7d
alerts:
  receivers:
    alertmanager: {type: alertmanager, url: "http://alertmanager.monitoring.svc:9093"}
